"""Which part may import which, as docs/architecture.md says."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src/otel_lens"
BASE = {"semconv", "model"}
MAY_IMPORT = {
    "semconv": set(),
    "model": {"semconv"},
    "context": {"semconv"},
    "loader": BASE,
    "workload": BASE,
    "lang": BASE,
    "invoker": BASE,
    "sensor": BASE | {"loader", "workload"},
    "timeline": BASE | {"loader", "workload", "sensor", "context"},
    "verdicts": BASE | {"lang"},
    "export": BASE | {"invoker"},
    "report": BASE | {"lang", "invoker"},
}
#: Asks which signals there are, and names none.
DISCOVERY = "otel_lens.signals"


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level < len(file.relative_to(SOURCE).parts), f"{file} leaves its folder"


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_those_beneath_it(part):
    files = [*SOURCE.glob(f"{part}.py"), *SOURCE.glob(f"{part}/**/*.py")]
    assert files
    wrong = [
        f"{file.relative_to(SOURCE)} imports {name}"
        for file in files
        for name in imported(file)
        if name.startswith("otel_lens.")
        and name != DISCOVERY
        and name.split(".")[1] not in {part, "__version__", *MAY_IMPORT[part]}
    ]
    assert wrong == []


def test_the_command_line_starts_with_nothing_heavy():
    code = "import sys, otel_lens.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {
        "rich",
        "jinja2",
        "grpc",
        "google",
        "opentelemetry",
        "ctypes",
        "otel_lens.sensor",
        "otel_lens.semconv",
        "otel_lens.verdicts",
    }
    assert loaded & heavy == set()

"""Which part may import which, as docs/architecture.md says."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from otel_lens.sensor.catalog import PROBES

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
    "launch": BASE | {"workload"},
    "sensor": BASE | {"loader", "workload"},
    "timeline": BASE | {"loader", "workload", "sensor", "context"},
    "verdicts": BASE | {"lang"},
    "export": BASE | {"invoker"},
    "report": BASE | {"lang", "invoker", "verdicts"},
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


SIGNALS = sorted(file.parent.name for file in SOURCE.glob("signals/*/__init__.py"))


def signals_used(files):
    """The signals whose code or names those files import."""
    paths = (name.split(".") for file in files for name in imported(file))
    return {path[2] for path in paths if path[1:2] in (["signals"], ["semconv"]) and path[2:]} & {*SIGNALS}


def files_of(signal):
    return [*SOURCE.glob(f"signals/{signal}/**/*.py"), *SOURCE.glob(f"semconv/{signal}.py")]


def test_only_signals_import_a_signal():
    others = set(SOURCE.rglob("*.py")).difference(*map(files_of, SIGNALS))
    assert {str(file): used for file in others if (used := signals_used([file]))} == {}


@pytest.mark.parametrize("signal", SIGNALS)
def test_a_signal_declares_the_signals_that_it_uses(signal):
    used = signals_used(files_of(signal))
    if signal in PROBES:
        used |= set(PROBES[signal].reads_probes)
    needs = set(getattr(importlib.import_module(f"otel_lens.signals.{signal}"), "NEEDS", ()))
    assert used - {signal} <= needs <= set(SIGNALS) - {signal}


def test_rules_and_views_import_no_loader():
    code = "from otel_lens import signals; signals.modules('*rules.py'); signals.modules('*view.py')"
    parts = {name.split(".")[1] for name in loaded_by(code) if name.startswith("otel_lens.")}
    assert "verdicts" in parts and parts & {"loader", "sensor", "timeline", "workload"} == set()


def loaded_by(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    return set(subprocess.check_output(command, text=True).split())


def test_the_command_line_starts_with_nothing_heavy():
    loaded = loaded_by("import otel_lens.cli")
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

"""Every English message of the product, with where it comes from."""

import ast
import re
from pathlib import Path

import otel_lens
from otel_lens.explain import explanations
from otel_lens.report import catalog
from otel_lens.semconv import VERDICT_KINDS
from otel_lens.verdicts.catalog import RULES

SOURCE = Path(otel_lens.__file__).parent
_IN_A_TEMPLATE = re.compile(r"""\b_\(\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')""")


def marked(code):
    """The literals given to `_` and `message`."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in ("_", "message"):
            first = node.args[0] if node.args else None
            assert not isinstance(first, ast.JoinedStr), f"No catalogue can hold {ast.unparse(node)}"
            choices = (first.body, first.orelse) if isinstance(first, ast.IfExp) else (first,)
            yield from (choice.value for choice in choices if isinstance(choice, ast.Constant))


def _each():
    for kind, rule in RULES.items():
        for wording in rule.wording.values():
            yield from ((text, kind) for text in wording)
    for kind, rule in RULES.items():
        yield from ((text, f"explain {kind}") for text in (VERDICT_KINDS[kind].doc, rule.measure))
        if told := explanations().get(kind):
            yield from ((text, f"explain {kind}") for text in (told.means, told.when))
    for table in catalog.row_types():
        yield from ((text, "tables") for text in (table.title, *table.labels, *table.figures))
    for path in sorted(SOURCE.rglob("*")):
        where = str(path.relative_to(SOURCE))
        if path.suffix == ".py":
            yield from ((text, where) for text in marked(path.read_text()))
        elif path.suffix in (".html", ".j2", ".jinja"):
            yield from ((ast.literal_eval(text), where) for text in _IN_A_TEMPLATE.findall(path.read_text()))


def messages():
    found = {}
    for text, where in _each():
        if text:
            found.setdefault(text, where)
    return found

"""RECORDING PAGE: imports all of otel-lens, runs the commands that need no root, and prints JSON."""

import importlib
import json
import pkgutil
import sys
from pathlib import Path

from click.testing import CliRunner

import otel_lens
from otel_lens import config
from otel_lens.cli import main
from otel_lens.export.recording import read
from otel_lens.lang import LANGUAGES, translator
from otel_lens.model import Batch, Owner, Workload
from otel_lens.report import Report
from otel_lens.report.top.board import Board
from otel_lens.sensor.catalog import PROBES
from otel_lens.verdicts.catalog import RULES
from otel_lens.verdicts.judge import Judge


def command(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


recording, page = sys.argv[1:]
for module in pkgutil.walk_packages(otel_lens.__path__, "otel_lens."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)

judge = Judge(config.load(None, {}, {}, {}), Owner(Workload("agent", "agent", {})), whole_life=True)
assert judge.observe(Batch(0, 10**9)) + judge.finish() == []
board = Board()
for record in read(Path(recording)):
    board.add(record, 1)
command("config")
for kind in RULES:
    assert kind in command("explain", kind)

tables = {table.row_type.title: table.row_type.__module__.split(".")[2] for table in Report().tables}
used = {
    "package": otel_lens.__path__[0],
    "probes": list(PROBES),
    "kinds": list(RULES),
    "tables": tables,
    "titles": {lang: {title: translator(lang)(title) for title in tables} for lang in LANGUAGES},
    "reports": {lang: command("report", recording, "--lang", lang, "--html", page) for lang in LANGUAGES},
}
print(json.dumps(used))

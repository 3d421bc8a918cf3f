"""The real probes inside the test's own process, which is quick, even in a guest."""

import os
import subprocess
import sys
import textwrap

from otel_lens import config
from otel_lens.model import Batch, Totals
from otel_lens.probes.shared.scope import Targets
from otel_lens.probes.shared.sensor import Sensor


def python(code, *arguments):
    """The command that runs this code in a bare interpreter."""
    return [sys.executable, "-I", "-S", "-c", textwrap.dedent(code), *map(str, arguments)]


def _matches(attributes, wanted):
    return all(attributes.get(key) == value for key, value in (wanted or {}).items())


class Seen(Batch):
    """Batches added up. In `where`, None asks for an attribute to be absent."""

    process = None

    def add(self, batch):
        self.end_ns = batch.end_ns
        self.duration_ns += batch.duration_ns
        for part in ("tallies", "intervals", "readings", "drops", "facts"):
            getattr(self, part).extend(getattr(batch, part))
        return self

    def of(self, signal, where=None):
        return [t for t in self.tallies if t.signal == signal and _matches(t.attributes, where)]

    def total(self, signal, where=None, *, owner=lambda owner: True):
        totals = Totals()
        for tally in self.of(signal, where):
            if owner(tally.owner):
                totals.add(tally.totals)
        return totals

    def spans(self, name, where=None):
        return [span for span in self.intervals if span.name == name and _matches(span.attributes, where)]


class Watcher:
    """With no targets, it watches only what it starts."""

    def __init__(self, settings, targets=None):
        self.settings = config.load(None, os.environ, settings, config.RUN_DEFAULTS)
        self.sensor = Sensor(self.settings, targets or Targets())

    def close(self):
        self.sensor.close()

    def start(self, command, **options):
        self.sensor.read()  # what an earlier test left
        with self.sensor.scope.launching():
            return subprocess.Popen(command, **options)

    def read(self):
        return Seen(0, 0).add(self.sensor.read())

    def __call__(self, command, **options):
        """Runs a command to its end, which must be a success. Its output is in `output`."""
        process = self.start(command, stdout=subprocess.PIPE, text=True, **options)
        output = process.communicate()[0]
        assert process.returncode == 0
        seen = self.read()
        seen.process, seen.output = process, output
        return seen

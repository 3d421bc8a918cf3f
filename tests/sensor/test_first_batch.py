import contextlib

import pytest
from lab.watching import Watcher

from otel_lens.sensor.clock import boot_ns
from otel_lens.signals.tcp.probe import TcpProbe

pytestmark = pytest.mark.system


def test_the_first_batch_leaves_out_the_loading_of_probes(monkeypatch):
    loaded, start = [], TcpProbe.start
    monkeypatch.setattr(TcpProbe, "start", lambda probe: (start(probe), loaded.append(boot_ns())))
    with contextlib.closing(Watcher({"probes": "tcp"})) as watch:
        assert 0 < watch.read().duration_ns <= boot_ns() - loaded[0]

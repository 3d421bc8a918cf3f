import pytest
from export.samples import AGENT
from lab.receiver import Receiver

from otel_lens.export import Exporter


@pytest.fixture
def setenv(monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.fixture
def protocol():
    return "http/protobuf"


@pytest.fixture
def receiver(protocol, setenv):
    with Receiver(protocol) as running:
        setenv(**running.env)
        yield running


@pytest.fixture
def start(monkeypatch):
    """Makes exporters, which on a loaded machine wait for a first answer as long as the test lets them."""
    monkeypatch.setattr("otel_lens.export.outbox.SHUTDOWN_WAIT_S", 60)
    exporters = []

    def make(**options):
        exporters.append(
            Exporter(AGENT, **{"output": None, "network": True, "metric_interval_s": 1} | options)
        )
        return exporters[-1]

    yield make
    for exporter in exporters:
        exporter.close(0)

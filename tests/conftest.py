import os

import pytest
from lab import netns as network_namespace

# A developer's own settings must not send a test's telemetry anywhere.
for name in [name for name in os.environ if name.startswith("OTEL_") or name == "TRACEPARENT"]:
    del os.environ[name]


@pytest.fixture
def netns():
    with network_namespace.entered():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not item.get_closest_marker("real_gpu"):
        report.outcome = "failed"
        report.longrepr = f"A skipped test is a failed test: {report.longrepr}"
    return report

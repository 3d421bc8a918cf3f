import contextlib
import os

import pytest
from lab import lens
from lab import netns as network_namespace
from lab.watching import Watcher

GUEST = os.environ.get("LENS_TEST_GUEST")
LOADER = os.environ.get("LENS_TEST_LOADER", "libbpf")

lens.forget_users_settings()


@pytest.fixture
def netns():
    with network_namespace.entered():
        yield


@pytest.fixture(scope="session")
def _bcc_watcher():
    """One for all modules, as BCC takes minutes to compile each probe in a guest."""
    with contextlib.closing(Watcher({"probes": "block,tcp,cuda", "block.slow": "1h"})) as watcher:
        yield watcher


@pytest.fixture(scope="module")
def watch(request):
    """Runs commands under the probes in the module's PROBES, which are loaded once, with its SETTINGS."""
    if LOADER == "bcc":
        yield request.getfixturevalue("_bcc_watcher")
        return
    settings = {"probes": request.module.PROBES, **getattr(request.module, "SETTINGS", {})}
    with contextlib.closing(Watcher(settings)) as watcher:
        yield watcher


def _belongs_here(item):
    if not GUEST:
        return not item.get_closest_marker("guest")
    if LOADER == "bcc":
        return item.get_closest_marker("bcc") is not None
    marker = item.get_closest_marker("guest") or item.get_closest_marker("portable")
    return marker is not None and (not marker.args or GUEST in marker.args)


def pytest_collection_modifyitems(config, items):
    """test_guests.py runs the rest, in one boot for each kernel."""
    config.hook.pytest_deselected(items=[item for item in items if not _belongs_here(item)])
    items[:] = filter(_belongs_here, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not item.get_closest_marker("real_gpu"):
        report.outcome = "failed"
        report.longrepr = f"A skipped test is a failed test: {report.longrepr}"
    return report

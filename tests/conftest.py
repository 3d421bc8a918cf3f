import contextlib
import os
import warnings
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol
from lab import lens, withheld
from lab import netns as network_namespace
from lab.watching import Watcher

GUEST = os.environ.get("LENS_TEST_GUEST")
LOADER = os.environ.get("LENS_TEST_LOADER", "libbpf")

lens.forget_users_settings()
lens.forget_ignored_signals()
lens.fail_fast()
os.environ["GIT_CONFIG_GLOBAL"] = str(Path(__file__).with_name("lab") / "gitconfig")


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


def pytest_addoption(parser):
    parser.addoption("--tier", choices=("unit", "system", "extended"), help="run the tests of one tier only")


def _tier(item):
    markers = {marker.name for marker in item.iter_markers()}
    if "extended" in markers:
        return "extended"
    needs_root = markers & {"system", "portable", "bcc", "real_gpu"} or {"watch", "netns"} & {
        *item.fixturenames
    }
    return "system" if needs_root else "unit"


def _belongs_here(item):
    if not GUEST:
        return not item.get_closest_marker("guest") and item.config.getoption("tier") in (None, _tier(item))
    if LOADER == "bcc":
        return item.get_closest_marker("bcc") is not None
    marker = item.get_closest_marker("guest") or item.get_closest_marker("portable")
    return marker is not None and (not marker.args or GUEST in marker.args)


def pytest_collection_modifyitems(config, items):
    """test_guests.py runs the rest, in one boot for each kernel."""
    config.hook.pytest_deselected(items=[item for item in items if not _belongs_here(item)])
    items[:] = filter(_belongs_here, items)


def pytest_runtest_protocol(item, nextitem):
    """A test that fails is run again, twice at most, only if the kernel withheld one of its events."""
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for last in (False, False, True):
        withheld.completions.clear()
        reports = runtestprotocol(item, nextitem=nextitem, log=False)
        if last or not withheld.completions or not any(report.failed for report in reports):
            break
        warnings.warn(f"Run again, as the kernel withheld completions: {withheld.completions}", stacklevel=1)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not item.get_closest_marker("real_gpu"):
        report.outcome = "failed"
        report.longrepr = f"A skipped test is a failed test: {report.longrepr}"
    return report

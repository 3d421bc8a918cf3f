"""Lockdown can only be raised, so test_guests.py names this file last in a boot. Nothing else finds it."""

from pathlib import Path

import pytest
from lab.hosts import findings, refusals_seen

from otel_lens.loader import Kernel, host
from otel_lens.model import LensError

pytestmark = pytest.mark.guest("6.1")
MODE = Path("/sys/kernel/security/lockdown")


def test_integrity_takes_nothing_away(users):
    MODE.write_text("integrity")
    found = findings((), "--probes=tcp,cuda")
    assert "lockdown for integrity" in found["kernel"]["detail"]
    assert [found[name]["status"] for name in ("kernel", "probe tcp", "probe cuda")] == ["ok"] * 3
    assert refusals_seen(users.folder, users.agent()) == 3


def test_confidentiality_is_named():
    MODE.write_text("confidentiality")
    kernel = findings(())["kernel"]
    assert (kernel["status"], kernel["remedy"]) == ("failed", "Boot with lockdown=integrity")
    with pytest.raises(LensError, match="lockdown for confidentiality"):
        Kernel("auto")


def test_confidentiality_does_refuse_the_core_and_is_suspected_where_the_mode_is_hidden(monkeypatch):
    """As in a container, which has no securityfs."""
    monkeypatch.setattr(host, "lockdown", lambda: None)
    kernel = Kernel("libbpf")
    with pytest.raises(LensError, match="lockdown"):
        kernel.start(kernel.core, {})
    kernel.close()

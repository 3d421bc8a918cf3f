"""The child that parses workloads' bytes."""

import json
import os
import subprocess
import sys

import pytest
from lab import confined

from otel_lens.workload import sandbox
from otel_lens.workload.failure import ReadError

DESCRIBE = """
import json, os, sys
sys.path[:] = sys.argv[1:]
from lab import confined
from otel_lens.workload import sandbox
os.set_inheritable(os.open("/dev/zero", os.O_RDONLY), True)
print(json.dumps(sandbox.parse(confined.describe, confined.own_status)))
"""
CAPABILITIES = "+sys_ptrace,+dac_read_search"
AGENTS = {
    "root": ([], "65534"),
    "ambient": (
        f"setpriv --reuid 4321 --regid 4321 --clear-groups --inh-caps {CAPABILITIES} "
        f"--ambient-caps {CAPABILITIES}".split(),
        "4321",
    ),
    "root without CAP_SETUID": (["setpriv", "--bounding-set", f"-all,{CAPABILITIES}"], "0"),
}


@pytest.mark.system
@pytest.mark.parametrize("agent", AGENTS)
def test_the_child_has_no_privilege_and_inherits_nothing(agent):
    launcher, user = AGENTS[agent]
    command = [*launcher, sys.executable, "-I", "-S", "-c", DESCRIBE, *sys.path]
    child = json.loads(
        subprocess.check_output(command, env={**os.environ, "OTEL_EXPORTER_OTLP_HEADERS": "a=b"})
    )
    assert child["Uid"] == child["Gid"] == [user] * 4
    assert {int(child[f"Cap{kind}"][0], 16) for kind in ("Inh", "Prm", "Eff", "Amb")} == {0}
    assert (child["NoNewPrivs"], child["Seccomp"]) == (["1"], ["2"])
    assert child["refused"] == ["open", "signal", "socket", "fork"]
    assert child["descriptors"] == ["/dev/null", "/dev/null", "socket"]
    assert not {*child["environment"]} - {"LC_CTYPE", "LD_LIBRARY_PATH"}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (confined.spins, "parser_failed"),
        (confined.hoards, "parser_failed"),
        (confined.lies, "parser_failed"),
        (confined.fails, "process_gone"),
    ],
)
def test_a_failure_is_a_read_error_and_spoils_nothing(function, reason):
    with pytest.raises(ReadError) as failure:
        sandbox.parse(function, confined.nothing, cpu_s=0.05 if function is confined.spins else 10)
    assert failure.value.reason == reason
    assert sandbox.parse(confined.answers, confined.nothing) == 23


def test_a_server_that_has_ended_is_replaced():
    assert sandbox.parse(confined.answers, confined.nothing) == 23
    sandbox._server.shutdown(2)
    assert sandbox.parse(confined.answers, confined.nothing) == 23

"""One `otel-lens agent`, scoped to a cgroup or a whole guest, in which trials run one after another."""

import contextlib
import itertools
import os
import tempfile
import time
from pathlib import Path

from lab import cgroups, lens
from lab.gpus import Gpus

GUEST = "LENS_TEST_GUEST" in os.environ
#: Everything that may run outside a guest. There, `file` can hook only system calls.
_PROBES = "all" if GUEST else "+dns,+file,+io_uring,+mpi,+nccl"
_HOOKS = {} if GUEST else {"OTEL_LENS_FILE_HOOKS": "syscalls"}
#: A rate over a window that is still filling crosses its limit sooner than it would under a daemon.
_WINDOW_S = 10.5


class Lane(contextlib.ExitStack):
    guest = GUEST

    def __init__(self, top, cpus, host_wide):
        super().__init__()
        assert GUEST or not host_wide
        self.cpus = cpus
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        folder.chmod(0o755)  # it is on the library path of programs that are not root
        self.watched, self.unwatched = (top / folder.name / name for name in ("watched", "unwatched"))
        self.watched.mkdir(parents=True)
        self.gpus, self._gpus = Gpus(folder, 8), itertools.cycle(range(7))
        options = "--probes", _PROBES, *(() if host_wide else ("--cgroup", self.watched))
        prefix = cgroups.inside(top / "agents", [])
        self.enter_context(lens.agent(folder, *options, env=self.gpus.env | _HOOKS, prefix=prefix))
        self._warm = time.monotonic() + _WINDOW_S
        self._recording = self.enter_context(open(folder / "agent.jsonl", "rb"))  # noqa: SIM115
        self._rest, self._news = b"", folder / "news.jsonl"

    def warm_up(self):
        time.sleep(max(self._warm - time.monotonic(), 0))

    def next_gpu(self):
        """Each trial has one that has been idle for a while. The last is the neighbour's."""
        return next(self._gpus)

    def news(self):
        """The verdicts since the last call, in the order in which they were told. `time` is the verdict's
        own, which some rules date back to the event."""
        *lines, self._rest = (self._rest + self._recording.read()).split(b"\n")
        self._news.write_bytes(b"\n".join(line for line in lines if b'"lens.verdict"' in line))
        return [
            {
                **{key: value for key, value in verdict.items() if key != "span"},
                "time": verdict["span"].end / 1e9,
                "heard": time.time(),
                "service": verdict["span"].resource["service.name"],
                "cgroup": verdict["span"].resource.get("process.linux.cgroup", ""),
            }
            for verdict in lens.Recording(self._news).verdicts
        ]

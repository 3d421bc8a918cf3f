"""NVIDIA GPUs, through NVML, and what the processes that use them do on the host. It has no C."""

import functools
import time
from collections import defaultdict

from otel_lens.model import Batch, LensError
from otel_lens.model.settings import Setting, duration
from otel_lens.sensor.probe import Probe
from otel_lens.signals.gpu.health import Health
from otel_lens.signals.gpu.nvml import Nvml, Sample
from otel_lens.signals.gpu.readings import Readings, name_of
from otel_lens.signals.gpu.users import Users
from otel_lens.workload import identify, procfs

#: A tick waits this long for its own sample. One that comes later serves the next tick.
_PATIENCE_S = 0.03
#: How long a sample may stand in for a late one, in judging processes. No metric is ever repeated.
_FRESH_S = 2.5


def _absolute_path(value: object) -> str:
    if not isinstance(value, str) or not value.startswith("/") or "\0" in value:
        raise ValueError("an absolute path")
    return value


def _deadline(value: object) -> int:
    if (nanoseconds := duration(value)) < 10**8:
        raise ValueError('a duration of "100ms" or more')
    return nanoseconds


class GpuProbe(Probe):
    name = "gpu"
    reads_probes = ("cuda",)
    bcc = True
    settings = (
        Setting("gpu.deadline", _deadline, "20s", "NVML's process is replaced if it is silent this long."),
        Setting(
            "gpu.release_file",
            _absolute_path,
            "/run/otel-lens.release-gpus",
            "While this file exists NVML is closed, so that a GPU can be reset.",
        ),
    )

    def start(self) -> None:
        shared, settings = self.shared, self.shared.settings
        lose = functools.partial(shared.losses.add, self.name)
        self._nvml = Nvml(settings["gpu.deadline"] / 1e9, settings["gpu.release_file"], lose)
        shared.held.callback(self._nvml.close)
        self._readings = Readings(identify(procfs.cgroups_of("self"), "otel-lens", "otel-lens"))
        self._users = Users()
        self._health: defaultdict[int, Health] = defaultdict(Health)
        self._latest: list[Sample] = []
        self._latest_at = 0.0
        self._nvml.ask()
        if settings["probes"].get(self.name):
            self._nvml.wait()
            if self._nvml.problem and not self._nvml.released:
                raise self._nvml.problem

    def all_blind_spots(self) -> list[LensError]:
        """Waits for NVML, which can take seconds to start, and returns what it cannot report."""
        samples = self._nvml.wait()
        if self._nvml.problem:
            return [self._nvml.problem]
        if not samples:
            return [LensError("NVML lists no GPU", "In a container, pass `--gpus all`")]
        return [
            LensError(f"The driver has lost {name_of(gpu)}", "Look for Xid errors: `sudo dmesg | grep NVRM`")
            if gpu["lost"]
            else LensError(
                f"NVML does not say how busy {name_of(gpu)} is, as with MIG",
                "Its processes are judged by their CUDA calls and CPU time alone",
            )
            for gpu in samples
            if "busy" not in gpu
        ]

    def known_blind_spots(self) -> list[LensError]:
        return [self._nvml.problem] if self._nvml.problem else []

    def prepare(self) -> None:
        self._nvml.ask()

    def collect(self, batch: Batch) -> None:
        samples, now = self._nvml.take(_PATIENCE_S), time.monotonic()
        if samples is not None:
            self._latest, self._latest_at = samples, now
        batch.facts += self._users.describe(batch, self._latest if now - self._latest_at < _FRESH_S else [])
        if samples:
            owners = self._users.owners()
            for sample in samples:
                batch.readings += self._readings.of(sample, owners)
                batch.facts.append(self._health[sample["index"]].of(sample, owners))


PROBE = GpuProbe

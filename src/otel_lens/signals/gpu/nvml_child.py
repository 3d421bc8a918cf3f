"""The program that calls NVML, which can hang or crash. It imports nothing of ours, to stay small.

Its arguments are pynvml's folder and the agent's pid. Its stdin is a socket: each byte asks for a sample,
`F` for a full one, and the answer is a marshalled list of GPUs, or the text of the error that ends it.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import marshal
import os
import sys
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PR_SET_PDEATHSIG = 1
_MOST_PROCESSES = 256


class Device:
    def __init__(self, nvml: "Any", index: int) -> None:
        self._nvml, self._handle = nvml, None
        self._lost = False
        self._since_us = 0
        try:
            self._handle = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError as error:
            self._lost = error.value != nvml.NVML_ERROR_NO_PERMISSION
        self._identity = {"index": index, "uuid": self._get("UUID"), "model": self._get("Name")}

    def sample(self, full: bool) -> "dict[str, Any]":
        """Returns the GPU's readings, without those that it does not support. `full` adds the slow ones."""
        get, nvml = self._get, self._nvml
        self._lost = self._lost and not self._handle
        reasons = get("CurrentClocksEventReasons")
        memory = get("MemoryInfo", nvml.nvmlMemory_v2) or get("MemoryInfo")
        found = {
            "busy": get("UtilizationRates", then=lambda rates: rates.gpu),
            "used": memory and memory.used,
            "size": memory and memory.total,
            "reasons": get("CurrentClocksThrottleReasons") if reasons is None else reasons,
            "holders": get("ComputeRunningProcesses", then=_holders),
        }
        if full:
            found |= {
                "celsius": get("TemperatureV", 0) or get("Temperature", 0),
                "milliwatts": get("PowerUsage"),
                "milliwatt_limit": get("EnforcedPowerLimit"),
                "millijoules": get("TotalEnergyConsumption"),
                "sm_mhz": get("ClockInfo", nvml.NVML_CLOCK_SM),
                "memory_mhz": get("ClockInfo", nvml.NVML_CLOCK_MEM),
                "encoder": get("EncoderUtilization", then=lambda pair: pair[0]),
                "decoder": get("DecoderUtilization", then=lambda pair: pair[0]),
                "corrected": get("TotalEccErrors", 0, nvml.NVML_VOLATILE_ECC),
                "uncorrected": get("TotalEccErrors", 1, nvml.NVML_VOLATILE_ECC),
                "shares": found["holders"] and get("ProcessUtilization", self._since_us, then=self._shares),
            }
        found |= {**self._identity, "lost": self._lost, "full": full}
        return {name: value for name, value in found.items() if value is not None}

    def _get(self, name: str, *arguments: int, then: "Callable[[Any], Any]" = lambda value: value) -> "Any":
        if self._handle and (function := getattr(self._nvml, f"nvmlDeviceGet{name}", None)):
            try:
                return then(function(self._handle, *arguments))
            except self._nvml.NVMLError as error:
                self._lost |= error.value == self._nvml.NVML_ERROR_GPU_IS_LOST
        return None

    def _shares(self, samples: "list[Any]") -> dict[int, int]:
        samples = sorted(samples, key=lambda sample: sample.timeStamp)[-_MOST_PROCESSES:]
        self._since_us = samples[-1].timeStamp if samples else self._since_us
        return {sample.pid: sample.smUtil for sample in samples}


def _holders(processes: "list[Any]") -> dict[int, int | None]:
    return {process.pid: process.usedGpuMemory for process in processes[:_MOST_PROCESSES]}


def main(folder: str, agent: str) -> None:
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, _signal.SIGKILL, 0, 0, 0)
    if os.getppid() != int(agent):
        return
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    sys.path.append(folder)
    # pynvml imports this and never uses it. It would bring in subprocess, shutil and tempfile: 2 MB.
    sys.modules["ctypes.util"] = types.SimpleNamespace(find_library=None)  # type: ignore[assignment]
    import pynvml  # type: ignore[import-untyped]

    try:
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
        gpus = [Device(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        os.write(0, marshal.dumps(str(error)))
        return
    with contextlib.suppress(AttributeError):
        libc.malloc_trim(0)
    while request := os.read(0, 1):
        os.write(0, marshal.dumps([gpu.sample(request == b"F") | {"driver": driver} for gpu in gpus]))
    pynvml.nvmlShutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])

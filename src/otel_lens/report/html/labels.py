"""What the page calls metrics and series. A metric that is not named here goes by its description."""

from collections.abc import Sequence

from otel_lens.lang import Translator, message
from otel_lens.report.html.timeline import Key, Track
from otel_lens.semconv import Metric, gpu
from otel_lens.semconv.common import SCOPE_NAME

SEPARATOR = " · "
OTHERS = message("(others)")

#: In the order of the charts.
TITLES = {
    "hw.gpu.utilization": message("GPU busy"),
    "hw.gpu.memory.usage": message("GPU memory in use"),
    "lens.cuda.time": message("Time in CUDA calls"),
    "lens.cuda.memcpy.io": message("Data copied by CUDA"),
    "lens.nccl.time": message("Time in NCCL calls"),
    "lens.mpi.time": message("Time in MPI calls"),
    "lens.span.time": message("Time in application spans"),
    "lens.cpu.time": message("CPU in use"),
    "lens.cpu.wait.duration": message("Waiting for a CPU"),
    "lens.cpu.throttled.time": message("Held back by a CPU quota"),
    "lens.block.io": message("Disk traffic"),
    "lens.block.duration": message("Disk latency"),
    "lens.file.io": message("File traffic"),
    "lens.file.duration": message("File latency"),
    "lens.io_uring.io": message("io_uring traffic"),
    "lens.io_uring.duration": message("io_uring latency"),
    "lens.tcp.connect.duration": message("Time to connect"),
    "lens.tcp.retransmits": message("Packets sent again"),
    "lens.net.drops": message("Packets dropped by this host"),
    "dns.lookup.duration": message("Time to look up a name"),
    "lens.memory.reclaim.duration": message("Waiting for free memory"),
    "lens.lock.wait.duration": message("Waiting for a lock"),
    "lens.irq.time": message("Time in interrupts"),
    "lens.process.oom_kills": message("Processes killed for lack of memory"),
}
#: Their charts are folded away.
MINOR_TITLES = {
    "lens.gpu.workload.utilization": message("GPU busy, by workload"),
    "lens.gpu.workload.memory.usage": message("GPU memory, by workload"),
    "hw.gpu.memory.utilization": message("Share of GPU memory in use"),
    "hw.gpu.memory.limit": message("Size of GPU memory"),
    "hw.temperature": message("GPU temperature"),
    "hw.power": message("GPU power"),
    "lens.gpu.power.limit": message("GPU power cap"),
    "hw.energy": message("GPU energy"),
    "lens.gpu.clock.frequency": message("GPU clocks"),
    "lens.gpu.throttled": message("GPU clocks held down"),
    "hw.errors": message("GPU memory errors"),
    "hw.status": message("GPU state"),
    "lens.cuda.calls": message("Calls to CUDA"),
    "lens.cuda.wait_time": message("Waiting for the GPU"),
    "lens.nccl.calls": message("Calls to NCCL"),
    "lens.nccl.io": message("Data passed to NCCL"),
    "lens.mpi.calls": message("Calls to MPI"),
    "lens.mpi.io": message("Data passed to MPI"),
    "lens.io_uring.requests": message("Requests to io_uring"),
    "lens.io_uring.queue_depth": message("Depth of io_uring queues"),
    "lens.io_uring.cpu.time": message("CPU spent submitting to io_uring"),
    "lens.io_uring.pinned_pages": message("Pages pinned for io_uring"),
    "lens.block.queue_time": message("Time queued for a disk"),
    "lens.file.operations": message("Operations on files"),
    "lens.memory.major_faults": message("Pages read back from disk"),
    "lens.memory.major_fault.time": message("Waiting for pages from disk"),
    "lens.irq.calls": message("Interrupts handled"),
    "lens.process.execs": message("Programs started"),
    "lens.process.lifetime": message("Lifetime of processes"),
    "lens.vm.up": message("Virtual machines running"),
    "lens.verdicts": message("Verdicts given"),
    "lens.incidents.open": message("Incidents open"),
}
_PLACES = {name: place for place, name in enumerate(TITLES)} | {
    name: len(TITLES) + 1 + place for place, name in enumerate(MINOR_TITLES)
}


def place(metric: Metric) -> tuple[int, str]:
    return _PLACES.get(metric.name, len(TITLES)), metric.name


def is_minor(metric: Metric) -> bool:
    return metric.name in MINOR_TITLES


def title(metric: Metric, _: Translator) -> str:
    return _(TITLES.get(metric.name) or MINOR_TITLES.get(metric.name) or metric.doc).removesuffix(".")


def labels(track: Track, keys: Sequence[Key], *, whole: bool) -> tuple[str, list[str]]:
    """What the series have in common, and what tells each from the rest. `whole` labels leave nothing out."""
    words = [_words(track, key) for key in keys]
    common = (
        [word for word in words[0] if all(word in own for own in words)] if words[1:] and not whole else []
    )
    distinct = [SEPARATOR.join([word for word in own if word not in common] or own[-1:]) for own in words]
    return SEPARATOR.join(common), distinct


def _words(track: Track, key: Key) -> list[str]:
    words = [str(key[0])]
    for name, value in zip(track.keys, key[1:], strict=False):
        if name.endswith(".port") and value:
            words[-1] = f"[{words[-1]}]:{value}" if ":" in words[-1] else f"{words[-1]}:{value}"
        elif isinstance(value, int):
            words.append(f"{name.rpartition('.')[2]} {value}")
        elif value and (name, value) != (gpu.TASK, "general"):
            words.append(str(value))
    if key[0] == SCOPE_NAME and words[1:]:  # what belongs to no workload, such as a GPU
        del words[0]
    return list(dict.fromkeys(words))

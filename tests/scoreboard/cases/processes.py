"""Faults of CPUs, memory, processes and virtual machines."""

import os
import signal
import sys

from lab import compile, cpu, disks, mpi
from lab.memory import MIB
from scoreboard.catalogue import MACHINE, ONE_CPU, Step, Truth, fault
from scoreboard.measuring import rate_of, schedstat, stopwatch, until

_QEMU = ("qemu-system-x86_64", "-nodefaults", "-display", "none", "-name", "web")
_STEPS = "steps a second"


def _crowd(stage, hogs, moved=False):
    """Unwatched hogs on the first CPU, unless moved. A neighbour computes on the other."""
    for _ in range(hogs):
        stage.start(cpu.load("spin", name="hog"), cgroup=stage.lane.unwatched, cpus=[stage.cpus[moved]])
    if stage.crowded:
        stage.start(cpu.load("spin"), "neighbour", cgroup=stage.next_door, cpus=stage.cpus[1:])


@fault("cpu_wait", mild=1, severe=6, least=0.25, needs=MACHINE, step=Step("`taskset`", _STEPS))
def noisy_neighbour(stage, hogs, advice):
    app = stage.work("compute", cpus=stage.cpus[:1])
    _crowd(stage, hogs, bool(advice))
    return Truth("hog", rate_of(lambda: schedstat(app.pid).waited), app.log.rate)


@fault(
    "vm_cpu_wait",
    mild=1,
    severe=6,
    least=0.25,
    needs=MACHINE,
    step=Step("move the other work away", "CPUs used"),
)
def crowded_vm(stage, hogs, advice):
    (firmware := stage.folder / "spin.rom").write_bytes(b"\xeb\xfe" * 32768)  # jumps to itself
    vm = stage.start([*_QEMU, "-machine", "isapc", "-m", "4", "-bios", firmware], cpus=stage.cpus[:1])
    until(lambda: schedstat(vm.pid).ran > 0.2)
    _crowd(stage, hogs, bool(advice))
    waiting = rate_of(lambda: schedstat(vm.pid).waited)
    return Truth("hog", waiting, rate_of(lambda: schedstat(vm.pid).ran))


@fault(
    "thread_oversubscription",
    mild=3,
    severe=6,
    least=1.5,
    needs=MACHINE,
    step=Step("Set OPENBLAS_NUM_THREADS=1", "products a second"),
)
def numpy_workers(stage, workers, advice):
    """Each makes a thread for each of the two CPUs, so this many are ready for each."""
    env = {advice["evidence.variable"]: str(advice["evidence.value"])} if advice else {}
    pool = stage.start([sys.executable, compile.PROGRAMS / "cpu_pool.py", workers, 0], "app", env=env)
    until(lambda: len(stage.pids()) > workers)
    seconds = stopwatch()

    def products():
        took = seconds()
        pool.communicate()
        return int(pool.log.text()) / took

    return Truth("OpenBLAS", rate_of(lambda: schedstat(*stage.pids()).ready / len(stage.cpus)), products)


@fault(
    "cpu_throttled",
    mild=60,
    severe=10,
    least=0.2,
    needs=MACHINE,
    guest=True,
    step=Step("Raise the quota", _STEPS),
)
def small_quota(stage, percent, advice):
    app = stage.work("compute")
    stage.limit("cpu.max", "max" if advice else percent * 1000)
    held = rate_of(lambda: stage.statistic("cpu.stat", "throttled_usec") / 1e6)
    return Truth(f".*/{stage.cgroup.name}", held, app.log.rate)


@fault("collective_straggler", mild=25, severe=200, least=0.1, needs=MACHINE)
def late_mpi_rank(stage, percent, _):
    """Rank 1 computes so much longer than rank 0, which then waits for 20% or 67% of the time."""
    job = stage.start(mpi.job("openmpi", "uneven", str(percent)), env=mpi.environment())
    until(lambda: job.log.ready)
    return Truth("rank 1", job.log.busy)


@fault(
    "fault_stall",
    mild=0.2,
    severe=2,
    least=0.1,
    step=Step("reading them through beforehand", "ms, median page"),
)
def cold_mapping(stage, seconds_a_second, advice):
    """A page takes 5 ms to read, which is no slow disk."""
    data, size = stage.slow_folder(0.005) / "data", MIB if advice else 16 * MIB
    if advice:
        stage.enter_context(data.open("rb")).read(size)
    app = stage.work("fault", data, size, rate=200 * seconds_a_second, threads=2)
    return Truth("app", app.log.busy, app.log.median_ms)


@fault("fault_stall", mild=0.2, severe=2, least=0.1)
def cold_disk(stage, seconds_a_second, _):
    """The same from a disk, which takes 2 ms."""
    app = stage.work("fault", stage.slow_disk(0.002).path, 16 * MIB, rate=500 * seconds_a_second, threads=2)
    return Truth("app", app.log.busy)


@fault(
    "mem_stall",
    mild=0.3,
    severe=1,
    least=0.01,
    needs=MACHINE,
    guest=True,
    step=Step("Raise the limit", "MiB a second"),
)
def thrashing(stage, share, advice):
    """For that share of its time it goes round 32 MiB of a mapped disk, with room for 8."""
    disk = stage.enter_context(disks.null_blk("irqmode=0"))
    stage.limit("memory.max", "max")
    app = stage.work("thrash", disk.path, 32 * MIB, share)
    if not advice:
        stage.limit("memory.max", int((stage.cgroup / "memory.current").read_text()) + 8 * MIB)
    stalled = rate_of(lambda: int((stage.cgroup / "memory.pressure").read_text().split("=")[-1]) / 1e6)
    return Truth("app", stalled, app.log.rate)


@fault(
    "oom_kill",
    mild=0.1,
    severe=1,
    hold=0,
    after=("mem_stall",),
    needs=MACHINE,
    guest=True,
    step=Step("Raise the limit", "% of children finish"),
)
def out_of_memory(stage, a_second, advice):
    stage.limit("memory.max", (256 if advice else 48) * MIB)
    app = stage.work("grow", 64, rate=a_second)
    return Truth("app", lambda: stage.statistic("memory.events", "oom_kill"), app.log.success_percent)


@fault("memory_growth", mild=300, severe=110, least=0.5, hold=70, needs=ONE_CPU, guest=True)
def heap_leak(stage, limit_mib, _):
    """A MiB a second, which leaves it four minutes or half of one. The hold has one round of samples more."""
    stage.limit("memory.max", limit_mib * MIB)
    app = stage.work("leak", 256, rate=4)
    return Truth("app", lambda: app.log.rate() / 4)


@fault("lock_wait", mild=3, severe=9, needs=MACHINE, guest=True, step=Step("split it", _STEPS))
def one_lock(stage, threads, advice):
    """All but one wait."""
    app = stage.work("lock", int(not advice), threads=threads)
    return Truth("app", lambda: app.log.busy() - 0.05 * app.log.rate(), app.log.rate)


@fault("irq_busy", mild=0.55, severe=1, least=0.3, needs=MACHINE, guest=True)
def packet_flood(stage, share, _):
    """Twice the limit for a warning is more than a CPU has."""

    def softirq_s():
        with open("/proc/stat") as stat:
            return int(stat.readlines()[1 + stage.cpus[-1]].split()[7]) / os.sysconf("SC_CLK_TCK")

    stage.work("broadcast", share, cpus=stage.cpus[-1:])
    return Truth("NET_RX", rate_of(softirq_s))


def _crashing(stage, name, a_second):
    """Under a name of its own, as a service's crashes are counted across its cgroups."""
    service = stage.cgroup.name
    return Truth(service, stage.work("crash", name, rate=a_second, service=service).log.failures)


@fault("crash", mild="SIGABRT", severe="SIGSEGV", hold=0)
def crashing_child(stage, name, _):
    return _crashing(stage, name, 0.01)


@fault("crash_loop", mild=0.5, severe=5, least=3, hold=0, after=("crash",))
def restarted_child(stage, a_second, _):
    return _crashing(stage, "SIGSEGV", a_second)


@fault("killed", mild=0.01, severe=2, hold=1.5)
def killed_worker(stage, a_second, _):
    return Truth("app", stage.work("kill", rate=a_second).log.failures)


@fault("vm_down", mild=signal.SIGTERM, severe=signal.SIGKILL, hold=0)
def killed_vm(stage, number, _):
    vm = stage.start([*_QEMU, "-S", "-machine", "none", "-qmp", "stdio"])
    until(lambda: "QMP" in vm.log.text())
    vm.send_signal(number)
    return Truth("web", lambda: vm.poll() is not None)

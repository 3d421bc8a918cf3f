"""Healthy real programs. Each is in a cgroup of its own, with no service name, as under `otel-lens run`."""

import glob
import shutil
import sys
import tempfile
from pathlib import Path

from lab import compile, disks, mpi
from lab.memory import MIB
from scoreboard.catalogue import HOST, LITTLE, ONE_CPU, healthy
from scoreboard.measuring import until


def _running(process):
    return lambda: process.poll() is None or print(process.log.text(), file=sys.stderr)


def _on_disk(stage):
    return Path(stage.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))


def _listening(stage, port):
    until(lambda: stage.run("ss", "-Hltn", f"sport = :{port}"))


@healthy(LITTLE)
def idle(stage):
    return _running(stage.start(["sleep", "1h"]))


@healthy(HOST, guest=True)
def idle_host(stage):
    """Kernel threads, and the scoreboard's own polling."""
    return idle(stage)


def _build(stage, prefix):
    folder = _on_disk(stage)
    head = "".join(f"#include <{name}.h>\n" for name in ("math", "pthread", "stdio", "stdlib", "string"))
    body = "".join(f"int f{n}(int x) {{ return x * {n} / (x + 3); }}\n" for n in range(100))
    (folder / "unit.c").write_text(head + body)
    rules = f"all: $(addsuffix .o,$(shell seq 9999))\n%.o: unit.c\n\t{prefix} gcc -O2 -c -o $@ $<\n"
    (folder / "Makefile").write_text(rules)
    stage.start(["make", "-s", "-j8"], cwd=folder)
    return (folder / "9.o").exists


@healthy()
def make(stage):
    return _build(stage, "")


@healthy()
def make_with_setsid(stage):
    """As Bazel and Buck start each action."""
    return _build(stage, "setsid --wait")


@healthy()
def postgres(stage):
    (binaries,) = glob.glob("/usr/lib/postgresql/*/bin")[-1:]
    folder, user = _on_disk(stage), ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    shutil.chown(folder, "nobody")
    stage.run(*user, f"{binaries}/initdb", "--no-sync", "--username=bench", folder, cwd=folder)
    stage.start([*user, f"{binaries}/postgres", "-D", folder, "-k", folder])
    client = [f"{binaries}/pgbench", "--host=127.0.0.1", "--username=bench"]
    until(lambda: "ready" in (folder / "postmaster.pid").read_text() if any(folder.glob("*.pid")) else 0)
    stage.run(*client, "--initialize", "--scale=2", "postgres")
    return _running(stage.start([*client, "--client=8", "--jobs=2", "--time=3600", "postgres"]))


@healthy()
def redis(stage):
    stage.start(["redis-server", "--appendonly", "yes"], cwd=_on_disk(stage))
    _listening(stage, 6379)
    return _running(stage.start(["redis-benchmark", "-q", "-l", "-t", "set,get,lpush,lpop"]))


@healthy()
def nginx(stage):
    folder = _on_disk(stage)
    folder.chmod(0o755)
    (folder / "index.html").write_text("x" * 2000)
    temporary = "".join(
        f"{use}_temp_path tmp;" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    server = f"access_log access.log; {temporary} server {{ listen 127.0.0.1:8000; root {folder}; }}"
    main = "daemon off; pid pid; worker_processes 2; events {}"
    (folder / "nginx.conf").write_text(f"{main} http {{ {server} }}")
    stage.start(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
    _listening(stage, 8000)
    stage.start(["wrk", "--threads=2", "--connections=64", "--duration=1h", "http://127.0.0.1:8000/"])
    return lambda: (folder / "access.log").stat().st_size > MIB


@healthy()
def numpy(stage):
    """One process, whose pool has a thread for each CPU."""
    return _running(stage.start([sys.executable, compile.PROGRAMS / "cpu_pool.py", 1, 0]))


def _fio(stage, *job):
    return _running(stage.start(["fio", "--name=job", "--time_based", "--runtime=1h", *job]))


@healthy()
def fio_direct(stage):
    """It keeps the machine's own disk full."""
    job = "--ioengine=io_uring", "--direct=1", "--rw=randrw", "--bs=1M", "--iodepth=16", "--size=128M"
    return _fio(stage, f"--directory={_on_disk(stage)}", *job)


@healthy(ONE_CPU)
def fio_random_reads(stage):
    job = "--ioengine=libaio", "--direct=1", "--rw=randread", "--bs=4k", "--iodepth=32", "--size=64M"
    return _fio(stage, f"--directory={_on_disk(stage)}", *job)


@healthy(guest=True)
def fio_streaming_at_its_limit(stage):
    """It reads far more through the page cache than its cgroup may hold, and never the same twice."""
    disk = stage.enter_context(disks.null_blk("irqmode=0"))
    stage.limit("memory.max", 400 * MIB)
    _fio(stage, f"--filename={disk.path}", "--rw=read", "--bs=1M", "--fadvise_hint=0")
    until(lambda: stage.statistic("memory.events", "max"))
    return lambda: disk.stat()["read"] > 500 * MIB


@healthy()
def mpi_job(stage):
    return _running(
        stage.start(mpi.job("openmpi", "steps", "99999", "nothing", ranks=4), env=mpi.environment())
    )


@healthy()
def slurm_steps(stage):
    """Parallel steps of one job share its CPUs, in the cgroups that Slurm gives them."""
    job = stage.cgroup / "system.slice/slurmstepd.scope/job_7"
    command = [sys.executable, "-c", "while True: sum(range(1000))"]
    steps = [stage.start(command, cgroup=job / f"step_{step}/user/task_0") for step in range(4)]
    return lambda: all(_running(step)() for step in steps)

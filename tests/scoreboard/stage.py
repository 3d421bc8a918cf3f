"""Where one trial runs: its own cgroup, network, mounts and folder, and the processes that it starts."""

import contextlib
import ctypes
import fcntl
import functools
import os
import platform
import shutil
import signal
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from lab import cgroups, compile, cpu, disks, dns, netns
from scoreboard.measuring import Log, until

_CLONE_NEWNS = 0x20000
_LIBC = Path(f"/lib/{platform.machine()}-linux-gnu/libc.so.6")
_WORK = Path(__file__).with_name("work.py")


@functools.cache
def private_libc():
    """The `dns` probe attaches to any C library that a watched process maps: never the system's."""
    return shutil.copy(_LIBC, compile.folder())


class Stage(contextlib.ExitStack):
    """Enter it in a thread that then ends, as the thread keeps its mounts."""

    def __init__(self, lane, name, crowded):
        super().__init__()
        self.lane, self.cpus, self.cgroup = lane, lane.cpus, lane.watched / name
        #: Whether there is a neighbour.
        self.crowded = crowded
        self.next_door, self.gpu = lane.watched / f"{name}-neighbour", lane.next_gpu()
        self.env = {**os.environ, **lane.gpus.env, "CUDA_VISIBLE_DEVICES": str(self.gpu)}

    def __enter__(self):
        self.enter_context(netns.entered())
        if netns.libc.unshare(_CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), "unshare")
        self.run("mount", "--make-rprivate", "/")
        self.run("mount", "--bind", private_libc(), _LIBC)
        self.run("mount", "--bind", dns.etc() / "resolv.conf", "/etc/resolv.conf")
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        self.folder.chmod(0o755)
        self._serve(socketserver.ThreadingUDPServer(("127.0.0.1", 53), _Resolver))
        return self

    def run(self, *command, **options):
        """Unwatched, to its end."""
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
        assert not done.returncode, f"{command}: {done.stderr}"
        return done.stdout

    def start(self, command, service=None, *, cgroup=None, cpus=None, env=None, **options):
        """Ahead of the machine's other work. Its `log` is what it prints."""
        cgroup = cgroup or self.cgroup
        on = ["taskset", "-c", ",".join(map(str, cpus or self.cpus))]
        command = cpu.pinned([*on, *cgroups.inside(cgroup, list(map(str, command)))], len(cpu.CPUS))
        named = {"OTEL_SERVICE_NAME": service} if service else {}
        output, path = tempfile.mkstemp(dir=self.folder)
        options = {"cwd": self.folder, "stdin": subprocess.PIPE, **options}
        process = subprocess.Popen(
            command, env=self.env | named | (env or {}), stdout=output, stderr=output, **options
        )
        os.close(output)
        process.log = Log(Path(path))
        self.callback(_end, process, cgroup if cgroup != self.lane.unwatched else None)
        return process

    def work(self, name, *arguments, rate=0, threads=1, service="app", **options):
        """One of work.py's operations, once it is ready."""
        process = self.start([sys.executable, _WORK, name, threads, rate, *arguments], service, **options)
        until(lambda: process.log.ready or process.poll() is not None)
        assert process.log.ready, process.log.text()
        return process

    def add_neighbour(self, with_disk):
        """Watched, and busier than most of the faulty workloads. A loop disk is slow unless a CPU is free."""
        arguments = [self.folder, *([self.disk().path] if with_disk else [])]
        rate = 2 if self.lane.guest else 15
        self.work(
            "neighbour", *arguments, rate=rate, service="neighbour", cgroup=self.next_door, cpus=cpu.CPUS
        )

    def server(self, delay=0):
        """The port of an unwatched server that answers each message after so many seconds."""
        server = _Server(("127.0.0.1", 0), _Answerer)
        server.delay = delay
        return self._serve(server)

    def _serve(self, server):
        server.daemon_threads = True
        threading.Thread(target=self.enter_context(server).serve_forever, args=[0.1]).start()
        self.callback(server.shutdown)
        return server.server_address[1]

    def lose(self, match):
        """Drops the incoming packets that match, and returns a function that counts them."""
        chain = f"chain input {{ type filter hook input priority 0; {match} counter drop; }}"
        self.run("nft", "-f", "-", input=f"table ip lossy {{\n{chain}\n}}")
        return lambda: int(self.run("nft", "list", "ruleset").partition("counter packets ")[2].split()[0])

    def counter(self, name):
        """One of this network's, by nstat's name."""
        return int(self.run("nstat", "-asz", name).split()[-2])

    def disk(self):
        return self.enter_context(disks.loop())

    def slow_folder(self, seconds, caching="cached"):
        """See slow_files.py."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        self.callback(self.run, "umount", "--lazy", "--no-canonicalize", folder)
        command = [sys.executable, "-S", _WORK.with_name("slow_files.py"), folder, seconds, caching]
        server = self.start(command, cgroup=self.lane.unwatched)
        until(lambda: server.log.ready)
        return folder

    def slow_disk(self, seconds):
        """A loop device over such a mount."""
        data = self.slow_folder(seconds, "direct") / "data"
        with open("/dev/loop-control") as control:
            fcntl.flock(control, fcntl.LOCK_EX)
            path = self.run("losetup", "--find", "--show", data).strip()
        self.callback(self.run, "losetup", "--detach", path)
        return disks.Disk(os.path.basename(path))

    def statistic(self, file, name):
        return int(dict(map(str.split, (self.cgroup / file).read_text().splitlines()))[name])

    def pids(self):
        return (self.cgroup / "cgroup.procs").read_text().split()

    def limit(self, name, value):
        """Sets a limit on the stage's cgroup. Guests only."""
        assert self.lane.guest
        self.cgroup.mkdir(exist_ok=True)
        for parent in reversed(self.cgroup.parents):
            if (control := parent / "cgroup.subtree_control").exists():
                control.write_text("+" + name.partition(".")[0])
        (self.cgroup / name).write_text(str(value))


def _end(process, cgroup):
    """With all in its cgroup, which has those that left its session too."""
    with process:
        if cgroup and cgroup.exists():
            (cgroup / "cgroup.kill").write_text("1")
            until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


class _Server(socketserver.ThreadingTCPServer):
    request_queue_size = 1024


class _Answerer(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            while self.request.recv(1 << 16):
                time.sleep(self.server.delay)
                self.request.sendall(b".")


class _Resolver(socketserver.BaseRequestHandler):
    """As lab.dns's, but many at once, and `200.good.test` takes 200 ms."""

    def handle(self):
        query, server = self.request
        label = query[13 : 13 + query[12]]
        time.sleep(int(label) / 1000 if label.isdigit() else 0)
        with contextlib.suppress(OSError):  # the trial is over
            server.sendto(dns.reply(query), self.client_address)

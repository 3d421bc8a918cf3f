"""churn.py DISK FOLDER PUBLISHER PAYLOAD: for each line of input, a new container comes, reads DISK 23 times,
and goes. If the line is `full`, it also gives every probe something to see, with new copies of the libraries
in FOLDER. Guests only."""

import ctypes
import mmap
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.append(os.path.dirname(__file__))

from cuda_driver import Driver, Nccl

DISK, FOLDER, PUBLISHER, PAYLOAD = sys.argv[1:]
CLONE_NEWNS, CLONE_NEWPID, MS_REC, MS_PRIVATE = 0x20000, 0x20000000, 0x4000, 0x40000
libc = ctypes.CDLL(None)


def read_disk(_=None):
    disk, buffer = os.open(DISK, os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4096)
    for block in range(23):
        os.preadv(disk, [buffer], block * 8192)


def files(scratch):
    with open(scratch / os.urandom(8).hex(), "wb", buffering=0) as file:
        file.write(bytes(23 * 8192))
        os.fsync(file.fileno())
    ring = Path(__file__).with_name("io_uring.py")
    subprocess.run([sys.executable, "-I", "-S", ring, "cached", file.name], check=True)


def network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
        span = f"on 1 span {os.urandom(16).hex()} {os.urandom(8).hex()} 1 1"
        commands = [f"publish none {PAYLOAD}", span, f"on 1 connect {server.getsockname()[1]}"]
        publisher = subprocess.Popen([PUBLISHER, *commands], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    for _ in range(7):
        socket.socket().connect_ex((f"127.0.{os.urandom(1)[0]}.1", 1))
    socket.getaddrinfo("localhost", 80)
    return publisher


def libraries(driver, nccl, mpi):
    def work(kernel):
        for _ in range(20):
            driver.launch(kernel=kernel)
            driver.to_device(4096)
            driver.sync()

    threads = [threading.Thread(target=work, args=(driver.kernel(os.urandom(4).hex()),)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    nccl.all_reduce(16)
    mpi.PMPI_Barrier(0)


def processes():
    for _ in range(5):
        subprocess.run(["/bin/busybox", "true"], check=True)
    if not os.fork():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.SIGABRT)
    os.wait()


def breakpoints():
    """For each churned library, how many bytes of its code in our memory differ from its file's."""
    counts = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, modes, offset, *_, path = line.split()
        if "x" in modes and path.endswith(".churned"):
            start, end = (int(address, 16) for address in addresses.split("-"))
            original = Path(path).read_bytes()[int(offset, 16) :]
            counts.append(sum(map(int.__ne__, ctypes.string_at(start, end - start), original)))
    return counts


def await_hooks():
    """Waits until the agent has hooked every library, and has stopped adding to that."""
    before, deadline = None, time.monotonic() + 300
    while (now := breakpoints()) != before or not all(now):
        assert time.monotonic() < deadline, now
        before = now
        time.sleep(2)


def everything(scratch):
    assert not libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None)
    assert not libc.mount(b"tmpfs", bytes(scratch), b"tmpfs", 0, None)
    for library in Path(FOLDER).glob("lib*"):
        shutil.copy(library, scratch / f"{library.name}.churned")
    driver = Driver(str(scratch / "libcuda.so.1.churned"))
    nccl = Nccl(0, 1, os.urandom(8).hex().encode(), str(scratch / "libnccl.so.2.churned"))
    mpi = ctypes.CDLL(str(scratch / "libmpi.so.40.churned"))
    read_disk()
    files(scratch)
    processes()
    publisher = network()
    await_hooks()
    libraries(driver, nccl, mpi)
    publisher.communicate(b"on 1 connect 1\n")


def forked(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def container(cgroup, scratch, work):
    (cgroup / "cgroup.procs").write_text("0")
    assert not libc.unshare(CLONE_NEWNS | CLONE_NEWPID)
    forked(lambda: work(scratch))


def come_and_go(work):
    cgroup = Path(f"/sys/fs/cgroup/docker-{os.urandom(32).hex()}.scope")
    cgroup.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        forked(lambda: container(cgroup, Path(scratch), work))
    cgroup.rmdir()


assert "LENS_TEST_GUEST" in os.environ
for line in sys.stdin:
    come_and_go(everything if line == "full\n" else read_disk)
    print(flush=True)

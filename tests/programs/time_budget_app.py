"""Spends known times in known ways inside spans. Arguments name scenarios. Each span prints a JSON line."""

import asyncio
import contextlib
import contextvars
import ctypes
import json
import mmap
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from cuda_driver import Driver
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

T = 0.2
tracer = TracerProvider(resource=Resource({"service.name": "budgeted"})).get_tracer("test")
told = []


def task_clock():
    """perf's count of this thread's time from switch to switch."""
    perf_event_open = {"x86_64": 298, "aarch64": 241}[os.uname().machine]
    software_task_clock = struct.pack("IIQ48x", 1, 64, 1)
    return open(ctypes.CDLL(None).syscall(perf_event_open, software_task_clock, 0, -1, -1, 0), "rb", 0)


def clocks(on_cpu):
    """The kernel's own count of this thread's time on a CPU, and of its time ready to run without one. That
    includes what interrupts and the hypervisor took."""
    cpu, between_switches = time.thread_time(), struct.unpack("Q", on_cpu.read(8))[0] / 1e9
    with open("/proc/thread-self/schedstat", "rb", 0) as stat:
        return cpu, int(stat.read().split()[1]) / 1e9, between_switches - cpu


def tell(name, span, **more):
    told.append({"name": name, "id": f"{span.context.span_id:016x}", **more})
    told[-1] |= {"start": span.start_time, "end": span.end_time}


def gained(before, after):
    cpu, queued, taken = (now - then for now, then in zip(after, before, strict=True))
    return {"cpu": cpu, "runqueue": queued + taken, "skew": abs(min(taken, 0))}


@contextlib.contextmanager
def measured(name, **more):
    """Reads the clocks just outside the span and just inside it, so the truth lies between however busy the
    machine is."""
    with task_clock() as on_cpu:
        outside = clocks(on_cpu)
        with tracer.start_as_current_span(name) as span:
            inside = clocks(on_cpu)
            yield span
            least = gained(inside, clocks(on_cpu))
        most = gained(outside, clocks(on_cpu))
    tell(name, span, least=least, most=most, **more)


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))


def compute():
    with measured("compute"):
        burn(T)


def sleep():
    with measured("sleep"):
        time.sleep(T)


def long_sleep():
    with measured("sleep"):
        time.sleep(5 * T)


def read():
    fd, buffer = os.open(os.environ["DISK"], os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4 << 20)
    with measured("read"):
        end = time.monotonic() + T
        while time.monotonic() < end:
            os.preadv(fd, [buffer], 0)


def receive(timeout=None, name="receive"):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), timeout) as client,
        server.accept()[0] as peer,
    ):
        threading.Timer(T, peer.send, [b"x"]).start()
        with measured(name, port=server.getsockname()[1]):
            client.recv(1)


def poll():
    receive(60, "poll")


def lock():
    held = threading.Lock()
    held.acquire()
    threading.Timer(T, held.release).start()
    with measured("lock"):
        held.acquire()


def gil():
    rival = threading.Thread(target=burn, args=[2 * T])
    rival.start()
    with measured("gil"):
        burn(T)
    rival.join()


def crowded():
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as rival:
        with measured("crowded"):
            burn(T)
        rival.kill()
    os.sched_setaffinity(0, cpus)


def child():
    with measured("child"):
        subprocess.run(["sleep", str(T)], check=True)


def nested():
    with measured("nested"):
        burn(T / 2)
        with measured("inner"):
            time.sleep(T / 2)
            for _ in range(40):
                with tracer.start_as_current_span("brief"):
                    time.sleep(T / 80)


def parallel():
    def job():
        with tracer.start_as_current_span("job"):
            time.sleep(T)

    with ThreadPoolExecutor(4) as pool, measured("parallel"):
        for future in [pool.submit(contextvars.copy_context().run, job) for _ in range(4)]:
            future.result()


def sharing():
    with ThreadPoolExecutor(4) as pool, measured("sharing"):
        for future in [pool.submit(contextvars.copy_context().run, time.sleep, T) for _ in range(4)]:
            future.result()


def awaiting():
    async def request():
        with tracer.start_as_current_span("awaiting") as span:
            began = time.monotonic()
            time.sleep(T / 4)
            yielded = time.monotonic()
            await asyncio.sleep(T)
            awaited = time.monotonic() - yielded
        tell("awaiting", span, slept=yielded - began, awaited=awaited)

    async def serve():
        await asyncio.gather(request(), request(), request())

    asyncio.run(serve())


def outlived(wait=lambda sock: sock.recv(1)):
    """Another thread goes on waiting, on a socket, long after the span has ended."""
    ours, theirs = socket.socketpair()
    with measured("outlived"):
        time.sleep(T)
        thread = threading.Thread(target=contextvars.copy_context().run, args=[wait, ours])
        thread.start()
        thread.join(T / 4)
    time.sleep(2 * T)
    theirs.send(b"x")
    thread.join()


def outlived_by_child():
    def wait(sock):
        with tracer.start_as_current_span("straggler"):
            sock.recv(1)
            burn(T)

    outlived(wait)


def abandoned():
    """The span's only thread is still waiting when another ends it, and until our input closes."""
    inside, spans = threading.Event(), []

    def wait():
        with tracer.start_as_current_span("abandoned", end_on_exit=False) as span:
            spans.append(span)
            inside.set()
            ours.recv(1)

    ours, theirs = socket.socketpair()
    threading.Thread(target=wait).start()
    inside.wait()
    time.sleep(2 * T)
    spans[0].end()
    sys.stdin.read()
    theirs.send(b"x")


def thread_a_request():
    def request():
        with tracer.start_as_current_span("thread_a_request") as span:
            cpu = time.thread_time()
            time.sleep(T / 4)
        tell("thread_a_request", span, cpu=time.thread_time() - cpu)

    threads = [threading.Thread(target=request) for _ in range(600)]
    for thread in threads:
        thread.start()
        time.sleep(1 / 450)
    for thread in threads:
        thread.join()


def many_children():
    with measured("many_children"):
        for _ in range(8000):
            with tracer.start_as_current_span("quick"):
                pass
        time.sleep(T)


def deep():
    def nest(levels):
        with measured("deep"):
            nest(levels - 1) if levels else time.sleep(T)

    nest(139)


def deep_and_quick():
    """All of its waits are far beneath it, in spans under the threshold."""

    def nest(levels):
        with tracer.start_as_current_span("quick"):
            nest(levels - 1) if levels else time.sleep(T / 100)

    with measured("deep_and_quick"):
        for _ in range(60):
            nest(20)


def ended_elsewhere():
    """A child is ended by another thread, before our sleep or during it, and stays current."""
    for delay in (0, T / 2):
        with measured("ended_elsewhere"), tracer.start_as_current_span("child", end_on_exit=False) as span:
            ender = threading.Timer(delay, span.end)
            ender.start()
            time.sleep(T)
        ender.join()


def dropped_child():
    never = TracerProvider(ALWAYS_OFF).get_tracer("test")
    with measured("dropped_child"), never.start_as_current_span("child"):
        time.sleep(T)


def background():
    """Threads that it starts at its end go on waiting, in other ways than it did."""
    ours, theirs = socket.socketpair()
    jobs = (ours.recv, 1), (threading.Event().wait, T), (select.select, [ours], [], [], T / 2)
    with measured("background"):
        time.sleep(T)
        threads = [threading.Thread(target=contextvars.copy_context().run, args=job) for job in jobs]
        for thread in threads:
            thread.start()
    time.sleep(2 * T)
    theirs.send(b"x")
    for thread in threads:
        thread.join()


def slow_among_quick():
    """Slow requests on an event loop that makes quick spans, each with a wait, as fast as it can."""

    async def slow():
        with tracer.start_as_current_span("slow_among_quick") as span:
            time.sleep(T / 10)
            await asyncio.sleep(T)
        tell("slow_among_quick", span)

    async def serve():
        requests = [asyncio.create_task(slow()) for _ in range(10)]
        for _ in range(20_000):
            with tracer.start_as_current_span("quick"):
                time.sleep(1e-6)
            await asyncio.sleep(0)
        await asyncio.gather(*requests)

    asyncio.run(serve())


def brief_workers():
    print("{}", flush=True)
    sys.stdin.readline()
    for _ in range(20):
        for _ in range(5):
            if not os.fork():
                with tracer.start_as_current_span("worker") as span:
                    time.sleep(0.03)
                tell("worker", span, pid=os.getpid())
                os.write(1, json.dumps(told[-1]).encode() + b"\n")
                os._exit(0)
        for _ in range(5):
            os.wait()


def healthy_with_children():
    """Requests that wait, while children come and go that do nothing."""
    for _ in range(8):
        with subprocess.Popen(["sleep", "0.1"]):
            receive(name="healthy")


def database():
    """Another process, which makes no span and no other event, computes while we wait for it."""
    code = """if True:
        import time
        while input():
            while time.process_time() < 0.55:
                pass
            print()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-uS", "-c", code], **pipes) as server:
        with measured("database"):
            server.stdin.write(b"query\n")
            server.stdout.read(1)
        print(json.dumps(told.pop()), flush=True)
        sys.stdin.read()
        server.stdin.write(b"\n")


def brief():
    for _ in range(200):
        with tracer.start_as_current_span("brief") as span:
            pass
        tell("brief", span)


def absurd():
    tracer.start_span("absurd", start_time=int(time.time())).end()


def unsampled():
    with TracerProvider(ALWAYS_OFF).get_tracer("test").start_as_current_span("unsampled"):
        time.sleep(T)


def forked():
    if not (pid := os.fork()):
        sleep()
        print(json.dumps(told[-1]), flush=True)
        os._exit(0)
    os.waitpid(pid, 0)


def on_request():
    print("{}", flush=True)
    for _ in sys.stdin:
        sleep()
        print(json.dumps(told.pop()), flush=True)


def on_request_in_worker():
    sleep()
    told.clear()
    if pid := os.fork():
        os.waitpid(pid, 0)
    else:
        on_request()


def gpu(blocking=False):
    driver = Driver()
    if blocking:
        driver.standInBlockingSync()
    with measured("gpu"):
        burn(T / 2)
        driver.to_device(int(T * 2e9))
        driver.launch(int(T * 1e6))
        driver.sync()


def gpu_blocking():
    gpu(blocking=True)


def gpu_at_once():
    """Spins, and so keeps its CPU, from when it says that it is ready until it has input."""
    driver = Driver()
    driver.standInBlockingSync()
    with contextlib.suppress(PermissionError):  # then it is only likely to keep it
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    with tracer.start_as_current_span("gpu_at_once") as span:
        print(flush=True)
        while not select.select([0], [], [], 0)[0]:
            pass
        driver.to_device(int(T * 2e9))
    tell("gpu_at_once", span)


def engine():
    """Another process does the reading, and one span is made only afterwards."""
    code = """if True:
        import mmap, os
        fd, buffer = os.open(os.environ["DISK"], os.O_DIRECT), mmap.mmap(-1, 16 << 20)
        while os.write(1, b"x") and os.read(0, 1):
            for _ in range(23):
                os.preadv(fd, [buffer], 0)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-S", "-c", code], **pipes) as worker:
        worker.stdout.read(1)
        began = time.time_ns()
        with measured("engine"):
            worker.stdin.write(b"x")
            worker.stdout.read(1)
            threading.Event().wait(0.011)
    span = tracer.start_span("afterwards", start_time=began)
    span.end()
    tell("afterwards", span)


for scenario in sys.argv[1:]:
    globals()[scenario]()
for line in told:
    print(json.dumps(line))

"""The `lock` probe is loaded in guests alone."""

import os

import pytest
from lab.watching import python
from verdicts.batches import Watch

from otel_lens.semconv.lock import KIND, WAIT

PROBES = "lock"
pytestmark = pytest.mark.guest("6.1")

#: Eight threads take turns at sleeping under a lock, and say how long they waited for it.
TURNS = """
    import ctypes, sys, threading, time
    libc = ctypes.CDLL(None)
    def pthread_mutex():
        mutex = ctypes.create_string_buffer(64)
        return lambda: libc.pthread_mutex_lock(mutex), lambda: libc.pthread_mutex_unlock(mutex)
    def python_lock():
        lock = threading.Lock()
        return lock.acquire, lock.release
    make, waits = globals()[sys.argv[1]], []
    def work(acquire, release):
        for _ in range(10):
            start = time.monotonic()
            acquire()
            waits.append(time.monotonic() - start)
            time.sleep(0.03)
            release()
            time.sleep(0.01)
    shared = make() if sys.argv[2] == "shared" else None
    threads = [threading.Thread(target=work, args=shared or make()) for _ in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    print(sum(waits))
"""


def verdicts(seen):
    """On one second that holds all of it, however slowly the guest ran."""
    judge = Watch(whole_life=True)
    return judge.tick(*seen.tallies) + judge.finish()


@pytest.mark.parametrize(
    "lock", [pytest.param("pthread_mutex", marks=pytest.mark.guest("5.10", "6.1")), "python_lock"]
)
def test_waits_meet_the_applications_own_clock(watch, lock):
    seen = watch(python(TURNS, lock, "shared"))
    # The application also counts the way back to a CPU; of Python's lock the first and last turns are unseen.
    assert 0.6 < seen.total(WAIT, {KIND: "application"}).busy_ns / 1e9 / float(seen.output) < 1.1
    (verdict,) = verdicts(seen)
    assert (verdict.kind, verdict.case, verdict.owner.pid) == ("lock_wait", "application", seen.process.pid)
    assert seen.spans("lock wait", {KIND: "application"})


def test_threads_with_a_lock_each_do_not_contend(watch):
    assert verdicts(watch(python(TURNS, "python_lock", "own"))) == []


def test_idle_pools_are_not_contention(watch):
    program = """
        import ctypes, os, queue, threading, time
        libc = ctypes.CDLL(None)
        mutex, condition = (ctypes.create_string_buffer(64) for _ in range(2))
        simple, plain, barrier = queue.SimpleQueue(), queue.Queue(), ctypes.create_string_buffer(64)
        libc.pthread_barrier_init(barrier, None, 5)
        def on_condition():
            libc.pthread_mutex_lock(mutex)
            libc.pthread_cond_wait(condition, mutex)
            libc.pthread_mutex_unlock(mutex)
        def serve(wait):
            while True:
                wait()
        for wait in (on_condition, simple.get, plain.get, lambda: libc.pthread_barrier_wait(barrier)) * 4:
            threading.Thread(target=serve, args=(wait,), daemon=True).start()
        for _ in range(10):
            time.sleep(0.2)
            libc.pthread_cond_signal(condition)
            simple.put(1)
            plain.put(1)
            libc.pthread_barrier_wait(barrier)
        os._exit(0)
    """
    seen = watch(python(program))
    assert verdicts(seen) == []  # of 32 s of sleep
    watch.until(lambda _: not list(watch.sensor.shared.kernel.maps["lock_waits"].items()), timeout=30)


@pytest.mark.guest
def test_kernel_locks_are_seen_or_said_to_be_unseen(watch):
    """A terminal's reader holds a kernel mutex while it waits for a line, so three others queue for it."""
    program = """
        import os, threading, time
        keyboard, terminal = os.openpty()
        readers = [threading.Thread(target=os.read, args=(terminal, 9)) for _ in range(4)]
        for reader in readers:
            reader.start()
        for reader in readers:
            call = f"/proc/self/task/{reader.native_id}/syscall"
            while not open(call).read().startswith(f"0 {terminal:#x} "):
                time.sleep(0.01)
        time.sleep(1)
        os.write(keyboard, b"\\n" * 4)
    """
    seen = watch(python(program))
    waits = seen.total(WAIT, {KIND: "kernel_mutex"})
    if os.environ["LENS_TEST_GUEST"] == "5.10":
        (spot,) = watch.probe("lock").blind_spots
        assert "kernel's own locks" in spot.cause and not waits.count
    else:
        assert 3 * 0.95e9 < waits.busy_ns < 3 * seen.duration_ns
        assert [verdict.case for verdict in verdicts(seen)] == ["kernel"]

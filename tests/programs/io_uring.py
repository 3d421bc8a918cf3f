"""Uses io_uring in known ways, with no library: io_uring.py SCENARIO [FILE]. It checks its own results."""

import ctypes
import errno
import mmap
import os
import socket
import struct
import sys
import time

libc = ctypes.CDLL(None, use_errno=True)
SETUP, ENTER, REGISTER = 425, 426, 427
NOP, READV, FSYNC, READ_FIXED, POLL_ADD, TIMEOUT, CANCEL, READ, WRITE = 0, 1, 3, 4, 6, 11, 14, 22, 23
MESSAGE, SEND_ZC = 40, 47
LINK, ASYNC, SKIP_SUCCESS = 4, 16, 64
SQPOLL = 2
COUNT, SIZE = 23, 8192


def call(*arguments):
    result = libc.syscall(*map(ctypes.c_long, arguments))
    assert result >= 0, os.strerror(ctypes.get_errno())
    return result


def address(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Ring:
    def __init__(self, entries=64, flags=0):
        setup = bytearray(struct.pack("8xI108x", flags))
        self.fd = call(SETUP, entries, address(setup))
        self.entries, self.room = struct.unpack_from("II", setup)
        tail, array = struct.unpack_from("4xI16xI", setup, 40)
        head, end, self.completions = struct.unpack_from("II12xI", setup, 80)
        self.shared = mmap.mmap(self.fd, array + 4 * self.entries)
        self.requests = mmap.mmap(self.fd, 64 * self.entries, offset=0x10000000)
        struct.pack_into(f"{self.entries}I", self.shared, array, *range(self.entries))
        self.tail, self.head, self.end = (
            ctypes.c_uint32.from_buffer(self.shared, n) for n in (tail, head, end)
        )
        self.unsent = 0

    def add(self, opcode, fd=-1, buffer=0, size=0, *, at=0, flags=0, more=0, tag=None):
        tag = self.tail.value + 1 if tag is None else tag
        request = (opcode, flags, fd, at, buffer, size, more, tag)
        struct.pack_into("BB2xiQQIIQ24x", self.requests, self.tail.value % self.entries * 64, *request)
        self.tail.value += 1
        self.unsent += 1

    def results(self, count):
        """Submits, and waits for that many completions."""
        results = []
        while self.unsent or len(results) < count:
            wake_poller, wait = 2, len(results) < count and self.head.value == self.end.value
            self.unsent -= call(ENTER, self.fd, self.unsent, wait, 1 | wake_poller, 0, 0)
            while self.head.value != self.end.value and len(results) < count:
                place = self.completions + self.head.value % self.room * 16
                results.append(struct.unpack_from("8xi", self.shared, place)[0])
                self.head.value += 1
        return results


memory = mmap.mmap(-1, 4 << 20, flags=mmap.MAP_PRIVATE)
memory.madvise(mmap.MADV_NOHUGEPAGE)
BUFFER = address(memory)


def direct():
    return os.open(sys.argv[2], os.O_RDWR | os.O_DIRECT)


def transfer(opcode, ring=None, buffer=BUFFER, size=SIZE, flags=0):
    ring, fd = ring or Ring(), direct()
    for n in range(COUNT):
        ring.add(opcode, fd, buffer, size, at=n * SIZE, flags=flags)
        assert ring.results(1) == [SIZE]


def read():
    transfer(READ)


def write():
    transfer(WRITE)


def readv():
    vectors = bytearray(struct.pack("4Q", BUFFER, SIZE // 2, BUFFER + SIZE, SIZE // 2))
    transfer(READV, buffer=address(vectors), size=2)


def read_fixed():
    ring, vector = Ring(), bytearray(struct.pack("2Q", BUFFER, SIZE))
    call(REGISTER, ring.fd, 0, address(vector), 1)
    transfer(READ_FIXED, ring)


def huge_pages():
    """Guests only, with some reserved."""
    huge = mmap.mmap(-1, 2 << 20, flags=mmap.MAP_PRIVATE | 0x40000)
    transfer(READ, buffer=address(huge))


def cached():
    ring, fd = Ring(), os.open(sys.argv[2], os.O_RDONLY)
    for n in range(COUNT):
        ring.add(READ, fd, BUFFER, SIZE, at=n * SIZE)
    assert ring.results(COUNT) == [SIZE] * COUNT


def workers():
    transfer(READ, flags=ASYNC)


def sqpoll():
    transfer(READ, Ring(flags=SQPOLL))


def pipe_reads(count, tag=None):
    """Leaves them waiting."""
    ring, (out, into) = Ring(), os.pipe()
    for _ in range(count):
        ring.add(READ, out, BUFFER, 1, tag=tag)
    ring.results(0)
    return ring, into


def deep(tag=None):
    ring, into = pipe_reads(COUNT, tag)
    os.write(into, bytes(COUNT))
    assert ring.results(COUNT) == [1] * COUNT


def same_tag():
    deep(tag=0)


def same_tag_mixed():
    ring, into = pipe_reads(1, tag=0)
    for _ in range(COUNT):
        ring.add(NOP, tag=0)
    assert ring.results(COUNT) == [0] * COUNT
    os.write(into, b"x")
    assert ring.results(1) == [1]


def fail():
    ring, fd = Ring(), os.open("/dev/null", os.O_RDONLY)
    for _ in range(COUNT):
        ring.add(WRITE, fd, BUFFER, 1)
    assert ring.results(COUNT) == [-errno.EBADF] * COUNT


def malformed():
    ring = Ring()
    ring.add(250)
    assert ring.results(1) == [-errno.EINVAL]


def broken_chain(flags=0):
    ring, fd = Ring(), os.open("/dev/null", os.O_RDONLY)
    ring.add(WRITE, fd, BUFFER, 1, flags=LINK | flags)
    for left in reversed(range(COUNT)):
        ring.add(NOP, flags=LINK if left else 0)
    expected = [-errno.EBADF] + ([] if flags else [-errno.ECANCELED] * COUNT)
    assert sorted(ring.results(len(expected)), reverse=True) == expected


def broken_silent_chain():
    broken_chain(SKIP_SUCCESS)


def silent():
    ring = Ring()
    for _ in range(COUNT):
        ring.add(NOP, flags=SKIP_SUCCESS | LINK)
    ring.add(NOP)
    assert ring.results(1) == [0]


def multishot():
    ring, events = Ring(), os.eventfd(0)
    ring.add(POLL_ADD, events, size=1, more=1, tag=77)
    ring.results(0)
    for _ in range(COUNT):
        os.eventfd_write(events, 1)
        assert ring.results(1)[0] & 1
        os.eventfd_read(events)
    ring.add(CANCEL, buffer=77)
    assert sorted(ring.results(2)) == [-errno.ECANCELED, 0]


def message():
    """It has the user_data of a request that is in flight on the other ring."""
    (other, into), ring = pipe_reads(1, tag=5), Ring()
    ring.add(MESSAGE, other.fd, size=9, at=5)
    assert (ring.results(1), other.results(1)) == ([0], [9])
    os.write(into, b"x")
    assert other.results(1) == [1]


def zero_copy():
    ring = Ring()
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as out,
    ):
        into = server.accept()[0]
        for _ in range(COUNT):
            ring.add(SEND_ZC, out.fileno(), BUFFER, 100)
            assert ring.results(1) == [100]
            into.recv(100, socket.MSG_WAITALL)
            ring.results(1)


def overflow():
    ring = Ring(entries=2)
    for _ in range(COUNT):
        ring.add(NOP)
        call(ENTER, ring.fd, 1, 0, 0, 0, 0)
    ring.unsent = 0
    assert ring.results(COUNT) == [0] * COUNT


def overflow_same_tag():
    """All are in flight at once, as they are linked, and the ring has no room for their completions."""
    ring = Ring(entries=32)
    for _ in range(ring.room):
        ring.add(FSYNC)
        ring.results(0)
    while ring.end.value < ring.room:
        os.sched_yield()
    for left in reversed(range(COUNT)):
        ring.add(NOP, tag=0, flags=LINK if left else 0)
    ring.results(ring.room + COUNT)


def abandon():
    pipe_reads(COUNT)
    os._exit(0)


def wait():
    """A timer, a read of a pipe that takes as long, a cancelled one, and a disk read behind the timer."""
    ring, into = pipe_reads(2)
    pause = bytearray(struct.pack("2Q", 0, 20_000_000))
    ring.add(TIMEOUT, buffer=address(pause), size=1, flags=8)  # linked whatever its result
    ring.add(READ_FIXED, direct(), BUFFER, SIZE)
    vector = bytearray(struct.pack("2Q", BUFFER, SIZE))
    call(REGISTER, ring.fd, 0, address(vector), 1)
    assert ring.results(2) == [-errno.ETIME, SIZE]
    ring.add(CANCEL, buffer=2)
    assert -errno.ECANCELED in ring.results(2)
    os.write(into, b"x")
    assert ring.results(1) == [1]


def spin():
    """Prints the CPU time that it took."""
    ring = Ring()
    ring.add(NOP)
    ring.results(1)
    began = time.thread_time()
    while time.thread_time() - began < 0.5:
        ring.add(NOP)
        ring.results(1)
    print(time.thread_time() - began)


globals()[sys.argv[1]]()

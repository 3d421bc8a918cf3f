"""Logs that no publisher of ours would write."""

import fcntl
import os
import random
import socket

import pytest
from timeline import generate_span_log_layout as generator

from otel_lens.timeline import span_log
from otel_lens.timeline.span_log import HEADER, RECORD, Handover, SpanLog, SpanLogError
from otel_lens.timeline.span_log_layout import CURRENT, MAGIC


class Writer:
    def __init__(self, capacity=8, seals=fcntl.F_SEAL_SHRINK, **header):
        self.fd = os.memfd_create("otel_lens_spans", os.MFD_ALLOW_SEALING)
        os.truncate(self.fd, HEADER.size + capacity * RECORD.size)
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, seals)
        self.capacity, self.head = capacity, 0
        self.header = {"magic": MAGIC, "version": 1, "size": RECORD.size, "slots": capacity} | header
        self.write(0)

    def write(self, count, kind=CURRENT):
        """Each record's time is its number."""
        for number in range(self.head, self.head + count):
            record = RECORD.pack((number + 1) % 2**32, kind << 24 | 1, number, b"span", b"", b"", 0, 0)
            os.pwrite(self.fd, record, HEADER.size + number % self.capacity * RECORD.size)
        self.head += count
        os.pwrite(self.fd, HEADER.pack(*self.header.values(), 1, self.head, b"\xffname"), 0)


@pytest.fixture(autouse=True)
def no_descriptor_leaks():
    before = set(os.listdir("/proc/self/fd"))
    yield
    assert set(os.listdir("/proc/self/fd")) <= before


def test_the_layout_is_the_headers():
    assert generator.MODULE.read_text() == generator.generate(), f"Run {generator.__file__}"


def test_a_reader_skips_the_fields_that_it_does_not_name():
    assert span_log.struct_of({"a": "I", "b": "8s", "c": "Q"}, "a c").format == "=I8xQ"


@pytest.mark.parametrize("names", ["b a", "a c"])
def test_a_reader_that_disagrees_with_the_header_is_refused(names):
    with pytest.raises(ValueError, match="in this order"):
        span_log.struct_of({"a": "I", "b": "I"}, names)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"version": 2}, "span_log_version"),
        ({"magic": b"other"}, "span_log_malformed"),
        ({"size": 8}, "span_log_malformed"),
        ({"slots": 0}, "span_log_malformed"),
        ({"slots": 9}, "span_log_malformed"),
        ({"capacity": span_log.MAX_CAPACITY + 1}, "span_log_malformed"),
        ({"seals": 0}, "span_log_malformed"),
    ],
)
def test_bad_headers(fault, reason):
    with pytest.raises(SpanLogError) as raised:
        SpanLog(Writer(**fault).fd)
    assert raised.value.reason == reason


def test_unknown_kinds_and_a_head_that_goes_back():
    writer = Writer()
    log = SpanLog(writer.fd)
    writer.write(2, kind=9)
    assert log.drain() == ([], {"span_log_version": 2})
    writer.head = 0
    writer.write(0)
    assert log.drain() == ([], {"span_log_malformed": 1})
    assert log.service_name() == "\ufffdname"
    log.close()


@pytest.mark.parametrize("seed", range(20))
def test_every_record_is_returned_in_order_or_counted(seed):
    rng = random.Random(seed)
    writer = Writer(capacity=rng.randint(2, 40))
    writer.head = start = rng.choice([0, 2**32 - 50])
    writer.write(writer.capacity - 1)
    log = SpanLog(writer.fd, missed_is_lost=False)
    copy, numbers, missing = log._copy, [], 0

    def overtaken(first, count):
        writer.write(rng.choice([0, 0, 1, 5, 50]))
        return copy(first, count)

    for log._copy in [overtaken] * 50 + [copy]:
        writer.write(rng.randrange(writer.capacity * 2))
        records, dropped = log.drain()
        numbers += [record.time for record in records]
        missing += dropped.total()
    assert numbers == sorted(set(numbers)) and numbers[-1] == writer.head - 1
    assert len(numbers) + missing == writer.head - start
    log.close()


@pytest.mark.parametrize("seed", range(20))
def test_scribbling_never_raises_and_stays_bounded(seed):
    rng = random.Random(seed)
    writer = Writer(capacity=16)
    log = SpanLog(writer.fd)
    for _ in range(200):
        writer.write(rng.randrange(20), kind=rng.randrange(5))
        for _ in range(rng.randrange(4)):
            offset = rng.randrange(rng.choice([32, HEADER.size + 16 * RECORD.size]))
            os.pwrite(writer.fd, rng.randbytes(rng.randint(1, 64)), offset)
        assert len(log.drain().records) <= 16
        assert len(log.service_name()) <= 224
    log.close()


def test_handover_waits_for_a_slow_sender_and_refuses_other_files(tmp_path):
    handover = Handover()
    with open(tmp_path / "file", "wb+") as file, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as slow:
        slow.connect(f"\0{handover.name}")
        for fds in ([], [file.fileno()], [file.fileno()] * 2, [slow.fileno()]):
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
                peer.connect(f"\0{handover.name}")
                socket.send_fds(peer, [b"L"], fds)
        assert handover.receive() == ([], {"span_log_lost": 1, "span_log_malformed": 3})
        writer = Writer()
        socket.send_fds(slow, [b"L"], [writer.fd])
        os.close(writer.fd)
        (handed,), dropped = handover.receive()
    assert (handed.pid, dropped) == (os.getpid(), {})
    handed.log.close()
    handover.close()

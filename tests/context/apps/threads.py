"""Each function is one scenario without an event loop."""

import contextvars
import ctypes
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from kit import done, expect, in_child, mapped, provider, published, slot, tracer
from opentelemetry import context, trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling


def nested():
    expect(None)
    with tracer.start_as_current_span("outer") as outer:
        expect(outer)
        assert published()[2] & 1
        try:
            with tracer.start_as_current_span("inner") as inner:
                expect(inner)
                raise KeyError
        except KeyError:
            expect(outer)
        tracer.start_span("never current").end()
        expect(outer)
        contextvars.Context().run(expect, None)
        with trace.use_span(trace.INVALID_SPAN):
            expect(None)
        expect(outer)
    expect(None)


def unsampled():
    other = TracerProvider(sampler=sampling.ALWAYS_OFF).get_tracer("other")
    with tracer.start_as_current_span("sampled"), other.start_as_current_span("not") as span:
        expect(span)
        assert not published()[2] & 1


def remote_parent():
    parent = trace.NonRecordingSpan(trace.SpanContext(2**128 - 1, 2**64 - 1, True, trace.TraceFlags(1)))
    with trace.use_span(parent):
        expect(parent)


def thousands_of_open_spans():
    """More than the publisher caches. Some libraries also replace a started span's ids."""
    spans = [tracer.start_span("open") for _ in range(5000)]
    for number, span in enumerate(spans[::7], 1):
        span._context = trace.SpanContext(number, number, False, trace.TraceFlags(1))
    for span in spans[::2]:
        span.end()
    for span in spans * 2:
        with trace.use_span(span):
            expect(span if span.is_recording() else None)


def many_threads():
    sys.setswitchinterval(1e-5)
    together = threading.Barrier(300)

    def request():
        expect(None)
        with tracer.start_as_current_span("request") as outer:
            together.wait()
            for _ in range(5):
                with tracer.start_as_current_span("step") as inner:
                    time.sleep(0)
                    expect(inner)
                expect(outer)
        expect(None)

    with ThreadPoolExecutor(300) as pool:
        for future in [pool.submit(request) for _ in range(600)]:
            future.result()


def pool():
    with ThreadPoolExecutor(1) as pool, tracer.start_as_current_span("request") as span:
        pool.submit(contextvars.copy_context().run, expect, span).result()
        pool.submit(expect, None).result()


def idle_pool_worker():
    """The worker's own context holds a span, as instrumentation of `threading` arranges."""
    with tracer.start_as_current_span("spawner") as span:
        pool = ThreadPoolExecutor(1, initializer=context.attach, initargs=[context.get_current()])
        worker = []
        pool.submit(lambda: (expect(span), worker.append(slot()))).result()
        while published(worker[0]):  # The result is set a moment before the worker goes idle.
            time.sleep(0.001)
        pool.submit(expect, span).result()


def ended_elsewhere():
    holding, ended, slots = threading.Barrier(21), threading.Event(), []

    def background():
        expect(span)
        slots.append(slot())
        holding.wait()
        ended.wait()
        contextvars.copy_context().run(expect, None)

    with tracer.start_as_current_span("request") as span:
        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=[background]) for _ in range(20)
        ]
        for thread in threads:
            thread.start()
        holding.wait()
        for other in slots:
            expect(span, other)
    for other in slots:
        expect(None, other)
    ended.set()
    for thread in threads:
        thread.join()


def ended_while_current():
    class Exporter(SpanProcessor):
        def on_end(self, span):
            expect(None)
            contextvars.copy_context().run(expect, None)

    provider.add_span_processor(Exporter())
    with tracer.start_as_current_span("request", end_on_exit=False) as span:
        expect(span)
        span.end()
        expect(None)


def span_in_thread_teardown():
    """A record made after Python has dropped the thread's state would never be freed."""
    variable, records = contextvars.ContextVar("connection"), []

    class Connection:
        def __del__(self):
            with tracer.start_as_current_span("close"):
                records.append(slot().value)

    def work():
        variable.set(Connection())
        nested()

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    while not records:
        time.sleep(0.001)
    assert records == [None]


def c_thread_calls_twice():
    """Each call from C gets a new Python state on the same thread: here the routine, then a destructor."""
    libc, key, thread, calls = ctypes.CDLL(None), ctypes.c_uint(), ctypes.c_ulong(), []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    def call(_):
        nested()
        calls.append(threading.get_native_id())
        if len(calls) == 1:
            libc.pthread_setspecific(key, ctypes.c_void_p(1))

    libc.pthread_key_create(ctypes.byref(key), call)
    libc.pthread_create(ctypes.byref(thread), None, call, None)
    libc.pthread_join(thread, None)
    assert calls == [calls[0]] * 2


def _forked(fork):
    def child():
        expect(None)
        contextvars.copy_context().run(expect, None)
        with tracer.start_as_current_span("in child") as span:
            expect(span)
            assert len(mapped("OTEL_CTX")) == len(mapped("otel_lens_spans")) == 1
            assert mapped("otel_lens_spans")[0][4] == parent_log
            in_child(lambda: expect(None), fork)
        expect(None)

    parent_log = mapped("otel_lens_spans")[0][4]
    with tracer.start_as_current_span("in parent") as span:
        in_child(child, fork)
        expect(span)


def forked():
    _forked(os.fork)


def forked_by_c():
    """As uWSGI does: Python's fork handlers never run."""
    _forked(ctypes.PyDLL(None).fork)


def forked_without_handlers():
    """Not even the C library's fork handlers run."""

    def child():
        with tracer.start_as_current_span("in child") as span:
            expect(span)
            assert len(mapped("OTEL_CTX")) == len(mapped("otel_lens_spans")) == 1
            in_child(lambda: contextvars.copy_context().run(expect, None), fork)
        expect(None)

    fork = ctypes.PyDLL(None)._Fork
    with tracer.start_as_current_span("in parent") as span:
        in_child(child, fork)
        expect(span)


def fork_spares_a_reused_descriptor():
    os.closerange(3, 100)
    ours = [os.open(os.devnull, os.O_RDONLY) for _ in range(20)]
    in_child(lambda: [os.readlink(f"/proc/self/fd/{fd}") == os.devnull or 1 / 0 for fd in ours])
    nested()


def greenlets():
    import gevent
    import greenlet

    def request():
        expect(None)
        with tracer.start_as_current_span("request") as span:
            for _ in range(5):
                gevent.sleep(0)
                expect(span)
        expect(None)

    def serve():
        switches = []
        earlier = greenlet.settrace(lambda *event: switches.append(event))
        assert earlier is None
        with tracer.start_as_current_span("server") as span:
            gevent.get_hub().loop.run_callback(expect, None)
            gevent.joinall([gevent.spawn(request) for _ in range(200)], raise_error=True)
            expect(span)
        assert len(switches) > 1000

    with ThreadPoolExecutor(1) as pool:
        pool.submit(serve).result()


def odd_contexts():
    for odd in ({}, [], None, {trace.propagation._SPAN_KEY: 7}):
        with tracer.start_as_current_span("request") as span:
            token = context.attach(odd)
            expect(None)
            context.detach(token)
            expect(span)
    for odd in (None, (), ("a", "b", "c", "d"), (1.5, 2, 3, 4)):
        with trace.use_span(trace.NonRecordingSpan(odd)):
            expect(None)
    with tracer.start_as_current_span("request", start_time=1.5, end_on_exit=False) as span:
        span.end("late")
        expect(None)
    assert (span.start_time, span.end_time) == (1.5, "late")


def errors_pass_through():
    def raised(function, *args):
        try:
            function(*args)
        except BaseException as error:
            return type(error)

    with tracer.start_as_current_span("request") as span:
        empty = contextvars.Context()
        assert empty.run(dict, a=1) == {"a": 1}
        assert raised(empty.run) is TypeError
        assert raised(empty.run, sys.exit) is SystemExit
        assert raised(empty.run, empty.run, print) is RuntimeError
        assert raised(context._RUNTIME_CONTEXT.detach, "no token") is TypeError
        expect(span)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    done()

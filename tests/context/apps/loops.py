"""Each coroutine is one scenario. The second argument names the loop: asyncio or uvloop."""

import asyncio
import contextlib
import contextvars
import random
import socket
import sys
import threading
import time

from kit import done, expect, published, slot, tracer


async def many_tasks():
    async def step(parent):
        expect(parent)
        with tracer.start_as_current_span("step") as span:
            await asyncio.sleep(random.choice([0, 0, 0.002]))
            expect(span)

    async def request():
        expect(None)
        with tracer.start_as_current_span("request") as span:
            for _ in range(3):
                await asyncio.gather(step(span), step(span))
                expect(span)
            await asyncio.to_thread(expect, span)
            await asyncio.get_running_loop().run_in_executor(None, expect, None)
            try:
                await asyncio.wait_for(asyncio.Event().wait(), 0.001)
            except asyncio.TimeoutError:
                expect(span)
        expect(None)

    await asyncio.gather(*(request() for _ in range(400)))


async def callbacks():
    loop = asyncio.get_running_loop()

    class Protocol(asyncio.Protocol):
        def __init__(self, span, received):
            self.span, self.received = span, received

        def data_received(self, data):
            expect(self.span)
            self.received.set_result(None)

    async def request(traced):
        with tracer.start_as_current_span("request") if traced else contextlib.nullcontext() as span:
            ours, theirs = socket.socketpair()
            received, late = loop.create_future(), loop.create_future()
            transport, _ = await loop.create_connection(lambda: Protocol(span, received), sock=ours)
            loop.call_soon(expect, span)
            loop.call_soon(expect, None, context=contextvars.Context())
            loop.call_later(0.002, lambda: (late.set_result(None), expect(span)))
            theirs.send(b"x")
            await asyncio.gather(received, late)
            transport.close()
            theirs.close()

    await asyncio.gather(*(request(number % 2) for number in range(200)))


async def background_task_outlives_span():
    started, ended = asyncio.Event(), asyncio.Event()

    async def background():
        expect(span)
        started.set()
        await ended.wait()
        expect(None)
        with tracer.start_as_current_span("its own") as own:
            expect(own)
        expect(None)

    with tracer.start_as_current_span("request") as span:
        task = asyncio.ensure_future(background())
        await started.wait()
    ended.set()
    await task


async def eager_tasks():
    class Subclass(asyncio.Task):
        pass

    async def child(parent):
        expect(parent)
        with tracer.start_as_current_span("child") as span:
            expect(span)
            await asyncio.sleep(0)
            expect(span)

    loop = asyncio.get_running_loop()
    with tracer.start_as_current_span("parent") as parent:
        for kind in (asyncio.Task, Subclass):
            first = kind(child(parent), loop=loop, eager_start=True)
            expect(parent)
            second = kind(child(None), loop=loop, eager_start=True, context=contextvars.Context())
            expect(parent)
            await asyncio.gather(first, second)


def loop_inside_span(loop):
    async def main():
        expect(span)
        woken, ours = loop.create_future(), slot()

        def watch():
            while published(ours):  # The test times out if the waiting loop keeps the span.
                time.sleep(0.001)
            loop.call_soon_threadsafe(woken.set_result, None)

        threading.Thread(target=watch, daemon=True).start()
        await woken
        expect(span)

    with tracer.start_as_current_span("outer") as span:
        for _ in range(2):
            loop.run_until_complete(main())
            expect(span)


if __name__ == "__main__":
    scenario, loop = globals()[sys.argv[1]], __import__(sys.argv[2]).new_event_loop()
    if scenario is loop_inside_span:
        scenario(loop)
    else:
        loop.run_until_complete(scenario())
    loop.close()
    done()

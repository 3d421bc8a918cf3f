"""Many requests at once, traced by the plain SDK. Each can be told by its peers and the size of its read."""

import asyncio
import json
import mmap
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from opentelemetry.sdk.trace import TracerProvider

STYLE, DISK, REQUESTS = sys.argv[1], os.open(sys.argv[2], os.O_RDONLY | os.O_DIRECT), 300
tracer = TracerProvider().get_tracer(__name__)


def address(group, number):
    return f"127.{group}.{number // 200}.{number % 200 + 1}"


def read(number):
    with tracer.start_as_current_span("inner") as span:
        os.preadv(DISK, [mmap.mmap(-1, 512 * (number + 1))], 0)
    return span


def report(number, outer, inner):
    request = {
        "trace": f"{outer.context.trace_id:032x}",
        "outer": f"{outer.context.span_id:016x}",
        "inner": f"{inner.context.span_id:016x}",
        "during": address(1, number),
        "afterwards": address(2, number),
        "size": 512 * (number + 1),
    }
    os.write(1, f"{json.dumps(request)}\n".encode())


def request(number, together):
    with tracer.start_as_current_span("outer") as outer:
        together.wait()
        inner = read(number)
        socket.create_connection((address(1, number), 7000)).close()
    socket.create_connection((address(2, number), 7000)).close()
    report(number, outer, inner)


async def connect(host):
    _, writer = await asyncio.open_connection(host, 7000)
    writer.close()


async def async_request(number):
    with tracer.start_as_current_span("outer") as outer:
        await asyncio.sleep(number % 7 / 1000)
        inner = await asyncio.to_thread(read, number) if number % 2 else read(number)
        await connect(address(1, number))
        outliving = asyncio.create_task(connect(address(2, number)))  # its context keeps the ended span
    await outliving
    report(number, outer, inner)


async def async_requests():
    await asyncio.gather(*map(async_request, range(REQUESTS)))


if STYLE == "threads":
    with ThreadPoolExecutor(100) as pool:
        list(pool.map(request, range(REQUESTS), [threading.Barrier(100)] * REQUESTS))
elif STYLE == "forks":
    for number in range(20):
        if not os.fork():
            request(number, threading.Barrier(1))
            os._exit(0)
    for _ in range(20):
        os.wait()
elif STYLE == "uvloop":
    import uvloop

    uvloop.run(async_requests())
else:
    asyncio.run(async_requests())

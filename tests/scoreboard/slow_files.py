"""slow_files.py FOLDER SECONDS cached|direct: a FUSE mount on which each read and fsync takes that long.

Any name there is a file of 16 MiB of zeros. The layouts are those of <linux/fuse.h>.
"""

import ctypes
import errno
import os
import struct
import sys
import threading
import zlib

LOOKUP, FORGET, GETATTR, OPEN, READ, WRITE, RELEASE, FSYNC, INIT, INTERRUPT = (
    1,
    2,
    3,
    14,
    15,
    16,
    18,
    20,
    26,
    36,
)
BATCH_FORGET = 42
DIRECT_IO, KEEP_CACHE = 1, 2
ROOT, VALID_S = 1, 3600


def attributes(node):
    return struct.pack("2Q44x2I20x", node, 16 << 20, 0o40777 if node == ROOT else 0o100666, 1)


def answer(operation, node, body, caching):
    if operation == INIT:
        return struct.pack("4I2HI40x", 7, 31, 0, 0, 64, 48, 128 << 10)
    if operation == LOOKUP:
        node = zlib.crc32(body)
        return struct.pack("4Q8x", node, 0, VALID_S, VALID_S) + attributes(node)
    if operation == GETATTR:
        return struct.pack("Q8x", VALID_S) + attributes(node)
    if operation == OPEN:
        return struct.pack("8xI4x", KEEP_CACHE if caching == "cached" else DIRECT_IO)
    if operation in (READ, WRITE):
        (size,) = struct.unpack_from("I", body, 16)
        return bytes(size) if operation == READ else struct.pack("I4x", size)
    return b"" if operation in (FSYNC, RELEASE) else None


def main(folder, seconds, caching):
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other"
    assert not ctypes.CDLL(None).mount(b"slow", os.fsencode(folder), b"fuse", 0, options.encode())
    print("ready", flush=True)
    while request := os.read(device, 256 << 10):
        operation, unique, node = struct.unpack_from("4xI2Q", request)
        if operation in (FORGET, BATCH_FORGET, INTERRUPT):
            continue
        body = answer(operation, node, request[40:], caching)
        reply = struct.pack("IiQ", 16 + len(body or b""), -errno.ENOSYS * (body is None), unique) + (
            body or b""
        )
        if operation in (READ, FSYNC):
            threading.Timer(float(seconds), os.write, (device, reply)).start()
        else:
            os.write(device, reply)


if __name__ == "__main__":
    main(*sys.argv[1:])

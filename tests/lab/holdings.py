"""What a process holds, as the kernel tells it."""

import contextlib
import ctypes
import os
from collections import Counter
from pathlib import Path

from otel_lens.loader.libbpf import library

_HASH = 1


def _fields(path):
    return dict(line.split(":", 1) for line in path.read_text().splitlines() if ":" in line)


def descriptors(pid):
    """The fields of each one's fdinfo."""
    found = []
    for note in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.append(_fields(note))
    return found


def files(pid):
    """The paths that it has open. It may close one meanwhile."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.append(os.readlink(link))
    return found


def identifiers(pid, kind):
    """Of its BPF objects of one kind: `link`, `map` or `prog`."""
    return {int(fields[f"{kind}_id"]) for fields in descriptors(pid) if f"{kind}_id" in fields}


@contextlib.contextmanager
def opened(kind, identifier):
    """A descriptor of that object, or None if it is gone."""
    fd = getattr(library(), f"bpf_{kind}_get_fd_by_id")(identifier)
    try:
        yield fd if fd >= 0 else None
    finally:
        if fd >= 0:
            os.close(fd)


def map_entries(pid):
    """By name, of the maps that can fill up. The others are arrays, or make room by themselves."""
    entries = Counter()
    for identifier in identifiers(pid, "map"):
        info, key = ctypes.create_string_buffer(40), ctypes.create_string_buffer(512)
        with opened("map", identifier) as fd:
            library().bpf_obj_get_info_by_fd(fd, info, ctypes.byref(ctypes.c_uint32(len(info))))
            keys, after = set(), None  # a walk begins again where its key is deleted
            while info.raw[0] == _HASH and not library().bpf_map_get_next_key(fd, after, key):
                keys.add(after := key.raw)
        entries[info.raw[24:].rstrip(b"\0").decode()] += len(keys)
    return +entries


def resident_kib(pid):
    return int(_fields(Path(f"/proc/{pid}/status"))["VmRSS"].split()[0])

"""What the agent finds from outside, with the readers that it uses for any publisher."""

import struct

from elftools.elf.elffile import ELFFile
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from otel_lens import context
from otel_lens.timeline import process_context, thread_context
from otel_lens.workload import mappings, memory

PRELUDE = """
import os
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
def provider(name, **more):
    return TracerProvider(resource=Resource.create({"service.name": name, **more}))
def pause(*words):
    print(os.getpid(), *words, flush=True)
    input()
"""


def read(process):
    pid = int(process.stdout.readline())
    found = process_context.read(pid, mappings.read(pid))
    assert found.has_thread_context()
    print(file=process.stdin, flush=True)
    return found.resource


def test_the_global_provider_describes_the_process(application):
    process = application(f"""{PRELUDE}
provider("first"); provider("second"); pause()
trace.set_tracer_provider(provider("global")); provider("later"); pause()
""")
    assert read(process)["service.name"] == "first"
    assert read(process)["service.name"] == "global"


def test_a_forked_worker_publishes_before_its_first_span(application):
    process = application(f"""{PRELUDE}
trace.set_tracer_provider(provider("workers")); pause()
if os.fork() == 0:
    pause()
""")
    parent, child = read(process), read(process)
    assert child["service.name"] == "workers"
    assert child["service.instance.id"] != parent["service.instance.id"]


def test_values_keep_their_types_and_huge_ones_are_left_out(application):
    process = application(f"""{PRELUDE}
many = {{f"key{{number}}": "v" * 1000 for number in range(100)}}
provider("caf\\u00e9\\ud800", n=-3, on=True, ratio=0.5, items=["a", "b"], huge="x" * 10**6, **many); pause()
""")
    pid = int(process.stdout.readline())
    (header,) = [mapping.start for mapping in mappings.read(pid) if b"OTEL_CTX" in mapping.path]
    size, address = struct.unpack("=12xI8xQ", memory.read(pid, header, 32))
    payload = memory.read(pid, address, size)
    assert payload[0] == 0x0A and payload[1] & 0x80 and size < 17_000
    resource = Resource.FromString(payload[3 : 3 + (payload[1] & 0x7F | payload[2] << 7)])
    values = {pair.key: pair.value for pair in resource.attributes}
    assert values["service.name"].string_value == "café?"
    assert (values["n"].int_value, values["on"].bool_value, values["ratio"].double_value) == (-3, True, 0.5)
    assert [item.string_value for item in values["items"].array_value.values] == ["a", "b"]
    assert "huge" not in values


def test_the_generic_reader_finds_each_threads_slot(application):
    process = application(f"""{PRELUDE}
import ctypes, threading, kit
with kit.tracer.start_as_current_span("request"):
    pause(ctypes.addressof(kit.slot()) - threading.get_ident(), kit.LIBRARY)
""")
    pid, from_thread_pointer, library = process.stdout.readline().split()
    location = thread_context.locate(int(pid), mappings.read(int(pid)))
    assert (location.model, library) == ("tlsdesc", str(context.LIBRARY.resolve()))
    # glibc has room to give a small library a fixed offset. On x86-64, a pthread_t is the thread pointer.
    assert (location.dtv, location.offset) == (None, int(from_thread_pointer))


def test_the_library_exports_the_agents_two_symbols_and_needs_only_old_glibc():
    with context.LIBRARY.open("rb") as file:
        elf = ELFFile(file)
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        exported = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
        needs = elf.get_section_by_name(".gnu.version_r").iter_versions()
        newest = max(int(version.name.split(".")[1]) for _, versions in needs for version in versions)
    assert exported == {"otel_thread_ctx_v1", "otel_lens_thread_ready", "PyInit_native"}
    assert newest <= 17

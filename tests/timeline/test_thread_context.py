import random
import shutil

import pytest
from lab import compile, publishers

from otel_lens.timeline import process_context, thread_context, tls_objects
from otel_lens.workload import mappings
from otel_lens.workload.failure import ReadError

# The model that each build must really have, and whether it goes through the DTV.
EXPECTED = {
    "tlsdesc_linked": ("tlsdesc", False),
    "tlsdesc_static": ("tlsdesc", False),
    "tlsdesc_dynamic": ("tlsdesc", True),
    "tlsdesc_protected": ("tlsdesc", True),
    "general_dynamic_linked": ("general_dynamic", True),
    "general_dynamic_loaded": ("general_dynamic", True),
    "general_dynamic_protected": ("general_dynamic", True),
    "initial_exec_linked": ("initial_exec", False),
    "initial_exec_loaded": ("initial_exec", False),
    "local_exec_pie": ("local_exec", False),
    "local_exec_no_pie": ("local_exec", False),
    "local_exec_static": ("local_exec", False),
    "musl_tlsdesc_linked": ("tlsdesc", False),
    "musl_tlsdesc_loaded": ("tlsdesc", True),
    "musl_general_dynamic": ("general_dynamic", True),
    "musl_local_exec": ("local_exec", False),
}

pytestmark = pytest.mark.system


def locate(publisher):
    return thread_context.locate(publisher.pid, mappings.read(publisher.pid))


def assert_follows_each_thread(publisher):
    spans = {thread: publisher.span(thread, sampled=thread != 2) for thread in range(3)}
    location = locate(publisher)
    spans[3] = publisher.span(3)
    spans[4] = None  # has never touched the variable
    publisher.end_span(1)
    spans[1] = None
    assert {thread: publisher.current_span(location, thread) for thread in spans} == spans
    return location


def copies(library, folder, count):
    return [shutil.copy(library, folder / f"libcopy{number}.so") for number in range(count)]


@pytest.mark.parametrize("build", publishers.BUILDS)
def test_each_tls_model_leads_to_each_threads_span(build):
    with publishers.start(build) as publisher:
        location = assert_follows_each_thread(publisher)
    assert (location.model, location.dtv is not None) == EXPECTED[build]
    assert build in location.library


@pytest.mark.parametrize("build", ["tlsdesc_dynamic", "general_dynamic_loaded"])
def test_a_slot_left_by_an_unloaded_library_gives_no_span(build, tmp_path):
    with publishers.start(build) as publisher:
        old_span, old = publisher.span(1), locate(publisher)
        publisher.ask("unload")
        publisher.ask(f"load {copies(publishers.library(build), tmp_path, 1)[0]}")
        span, new = publisher.span(2), locate(publisher)

        assert new.dtv.slot_offset == old.dtv.slot_offset
        assert publisher.current_span(old, 1) == old_span, "the stale slot should still be there"
        assert publisher.current_span(new, 1) is None
        assert publisher.current_span(new, 2) == span


@pytest.mark.parametrize("build", ["general_dynamic_loaded", "tlsdesc_dynamic", "musl_general_dynamic"])
def test_a_library_loaded_after_a_hundred_others(build, tmp_path):
    _, flags, compiler = publishers.BUILDS[build]
    other = compile.library(
        f"libother_{build}.so", "publisher_tls.c", "-Dotel_thread_ctx_v1=other", *flags, compiler=compiler
    )
    with publishers.running(publishers.command(build)[:1]) as publisher:
        publisher.where(1)  # starts with a short DTV
        for path in [*copies(other, tmp_path, 100), publishers.library(build)]:
            publisher.ask(f"load {path}")
        span, location = publisher.span(2), locate(publisher)

        assert location.dtv.slot_offset > 100 * 8
        assert publisher.current_span(location, 1) is None
        assert publisher.current_span(location, 2) == span


@pytest.mark.parametrize("build", ["tlsdesc_dynamic", "general_dynamic_loaded"])
def test_private_copies_are_all_found_and_ours_comes_last(build, tmp_path):
    (tmp_path / "_otel_lens_publisher").mkdir()
    ours = shutil.copy(publishers.library(build), tmp_path / "_otel_lens_publisher")
    with publishers.start(build) as publisher:
        their_span = publisher.span(1)
        publisher.ask(f"load {ours}")
        our_span = publisher.span(2)
        locations = thread_context.locate_all(publisher.pid, mappings.read(publisher.pid))
        assert [publisher.current_span(location, 1) for location in locations] == [their_span, None]
        assert [publisher.current_span(location, 2) for location in locations] == [None, our_span]


@pytest.mark.parametrize("build", ["tlsdesc_dynamic", "general_dynamic_loaded"])
def test_a_definition_that_another_overrides_leads_to_the_one_in_use(build):
    with publishers.start(
        build, prefix=["env", f"LD_PRELOAD={publishers.library('tlsdesc_linked')}"]
    ) as publisher:
        span = publisher.span()
        locations = thread_context.locate_all(publisher.pid, mappings.read(publisher.pid))
        assert {publisher.current_span(location) for location in locations} == {span}


def test_a_library_that_only_a_container_can_see(tmp_path):
    build = "general_dynamic_loaded"
    script = 'mount -t tmpfs none "$1" && cp "$2" "$1/libinside.so" && exec "$3" "load $1/libinside.so"'
    arguments = [tmp_path, publishers.library(build), publishers.command(build)[0]]
    with publishers.running(["unshare", "--mount", "sh", "-c", script, "sh", *arguments]) as publisher:
        publisher.answer()
        publisher.ask(f"chroot {tmp_path}")
        assert not list(tmp_path.iterdir())
        assert assert_follows_each_thread(publisher).library == "libinside.so"


def test_a_file_overwritten_in_place_is_read_again(tmp_path):
    path = tmp_path / "libsame_inode.so"
    for build in ("tlsdesc_dynamic", "initial_exec_loaded"):
        shutil.copyfile(publishers.library(build), path)
        with publishers.running([publishers.command(build)[0], f"load {path}"]) as publisher:
            publisher.answer()
            assert assert_follows_each_thread(publisher).model == EXPECTED[build][0]


def test_a_program_that_does_not_export_the_variable():
    program = compile.program("unexported", "publisher.c", "publisher_tls.c")
    with publishers.running([program]) as publisher, pytest.raises(ReadError) as failure:
        locate(publisher)
    assert failure.value.reason == "no_tls_symbol"
    assert "--export-dynamic-symbol" in failure.value.remedy


def test_a_process_that_exits_while_being_read():
    with publishers.start("tlsdesc_dynamic") as publisher:
        mapped = mappings.read(publisher.pid)
    with pytest.raises(ReadError) as failure:
        thread_context.locate(publisher.pid, mapped)
    assert failure.value.reason == "process_gone"


@pytest.mark.parametrize("build", ["tlsdesc_dynamic", "general_dynamic_loaded", "musl_tlsdesc_loaded"])
def test_any_memory_gives_a_bounded_location_or_a_reason(build, monkeypatch):
    chance, read = random.Random(4947), thread_context.memory.read

    def garbled(pid, address, size):
        data = bytearray(read(pid, address, size))
        if chance.random() < 0.5:
            word = chance.choice([0, 1, -1, 8, address, 1 << 31, -(1 << 63), chance.getrandbits(63)])
            start = 8 * chance.randrange(size // 8)
            data[start : start + 8] = word.to_bytes(8, "little", signed=True)
        return bytes(data)

    outcomes = set()
    with publishers.start(build) as publisher:
        publisher.span()
        mapped = mappings.read(publisher.pid)
        objects = tls_objects.find(publisher.pid, mapped)
        monkeypatch.setattr(tls_objects, "find", lambda *_: objects)
        monkeypatch.setattr(thread_context.memory, "read", garbled)
        for _ in range(300):
            try:
                location = thread_context.locate(publisher.pid, mapped)
            except ReadError as failure:
                outcomes.add(failure.reason)
                continue
            outcomes.add("found")
            assert -(1 << 31) <= location.offset < 1 << 31
            assert not location.dtv or (0 < location.dtv.slot_offset < 1 << 20 and location.dtv.minimum >= 0)
    assert outcomes >= {"found", "tls_unresolved", "tls_unsupported"}


def test_an_application_traced_by_ddtrace(netns):
    with publishers.start_ddtrace("checkout") as application:
        context = process_context.read(application.pid, mappings.read(application.pid))
        assert context.has_thread_context()
        assert context.resource["service.name"] == "checkout"
        assert assert_follows_each_thread(application).model == "tlsdesc"

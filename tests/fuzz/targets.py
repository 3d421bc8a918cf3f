"""Every target, for the guided fuzzer and the seeded tests alike."""

import random
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from fuzz import kernel_records, recordings, workloads


class Target(NamedTuple):
    #: Gives a context whose value takes one input.
    opened: Callable
    seeds: Callable
    #: How many inputs the seeded test tries.
    rounds: int


def _noise():
    chance = random.Random(23)
    return [chance.randbytes(chance.choice((64, 256, 1024))) for _ in range(300)]


def _plain(function):
    return partial(nullcontext, function)


TARGETS = {
    "cgroup_names": Target(_plain(workloads.cgroup_names), workloads.cgroup_seeds, 2000),
    "process_context": Target(_plain(workloads.context), workloads.context_seeds, 2000),
    "traceparent": Target(_plain(workloads.trace_parent), workloads.traceparent_seeds, 2000),
    "elf": Target(_plain(workloads.elf_file), workloads.elf_seeds, 300),
    "config": Target(_plain(workloads.config_file), workloads.config_seeds, 300),
    "span_log": Target(_plain(workloads.span_log), _noise, 500),
    "kernel_records": Target(kernel_records.target, _noise, 200),
    "recording_bytes": Target(partial(recordings.compiling_once, recordings.any_bytes), recordings.seeds, 60),
    "recording_values": Target(partial(recordings.compiling_once, recordings.any_values), _noise, 100),
}

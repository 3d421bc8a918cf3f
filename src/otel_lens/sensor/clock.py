"""The probes' clock is boot time, which neither steps nor stops in suspend."""

import time


def boot_ns() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def boot_to_unix_ns() -> int:
    """The offset moves whenever the clock is set. The tightest of a few readings was not interrupted."""
    readings = [(boot_ns(), time.time_ns(), boot_ns()) for _ in range(3)]
    before, unix, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return unix - (before + after) // 2

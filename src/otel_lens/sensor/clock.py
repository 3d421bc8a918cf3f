"""The probes' clock is boot time, which neither steps nor stops in suspend."""

import time


def boot_ns() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def boot_to_unix_ns() -> int:
    """Returns what to add to a boot time to get Unix time. It changes whenever the clock is set.

    Of a few readings it uses the quickest, which is the least likely to have been interrupted.
    """
    readings = [(boot_ns(), time.time_ns(), boot_ns()) for _ in range(3)]
    before, unix, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return unix - (before + after) // 2

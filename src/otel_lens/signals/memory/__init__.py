"""Time lost to reclaim and major page faults."""

NEEDS = ("block",)

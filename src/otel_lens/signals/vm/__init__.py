"""QEMU virtual machines: their names, their waits and their ends."""

NEEDS = ("block", "cpu", "memory", "process")

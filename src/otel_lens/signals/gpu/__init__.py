"""NVIDIA GPUs, and what limits the processes that use them."""

NEEDS = ("block", "cuda")

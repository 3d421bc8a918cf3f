"""Calls into NCCL."""

NEEDS = ("collectives", "cuda")

"""Calls into MPI libraries."""

NEEDS = ("collectives", "file")

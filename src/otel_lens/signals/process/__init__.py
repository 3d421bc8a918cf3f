"""Execs, exits, crashes and kills, and the memory that processes hold."""

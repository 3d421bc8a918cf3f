"""Execs, exits, crashes and OOM kills."""

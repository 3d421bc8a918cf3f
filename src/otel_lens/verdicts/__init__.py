"""The engine that turns observations into verdicts. The rules themselves are each signal's own.

Nothing here does I/O or reads a clock.
"""

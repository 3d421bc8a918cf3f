"""Calls into the CUDA driver."""

"""Time on a CPU, waits for one, and who held it meanwhile."""

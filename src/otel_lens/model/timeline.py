"""The key under which a thread's time is counted in a time budget."""

#: A part of the budget, such as `disk`, and its culprit, such as `nvme0n1`, or "".
Cause = tuple[str, str]

"""What a stretch of a thread's time is put down to."""

#: A part of the budget, such as `disk`, and its culprit, such as `nvme0n1`, or "".
Cause = tuple[str, str]

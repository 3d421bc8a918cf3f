"""Names that only a recording holds."""

from otel_lens.semconv.catalog import attribute

FORMAT = 1
FORMAT_VERSION = attribute(
    "lens.recording.version", "int", "The format of a recording, on the scope in its first line."
)
BASELINE_TIME = attribute(
    "lens.recording.baseline_time",
    "int",
    "On that scope in a rotated recording: points of this Unix time in nanoseconds repeat the part before.",
)
START_TIME = attribute(
    "lens.recording.start_time",
    "int",
    "When a recording or part began, in Unix nanoseconds. It is on the scope in its first and last lines.",
)
LINES = attribute(
    "lens.recording.lines", "int", "On the scope in the last line: how many lines belong between those two."
)
CONTINUED = attribute(
    "lens.recording.continued", "boolean", "On the scope in the last line: whether another part follows."
)

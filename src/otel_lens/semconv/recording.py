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

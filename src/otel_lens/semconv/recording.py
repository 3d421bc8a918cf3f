"""Names that only a recording holds."""

from otel_lens.semconv.catalog import attribute

FORMAT = 1
FORMAT_VERSION = attribute(
    "lens.recording.version", "int", "The format of a recording, on the scope in its first line."
)

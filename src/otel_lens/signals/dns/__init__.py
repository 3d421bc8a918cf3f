"""Name lookups."""

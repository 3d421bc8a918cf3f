"""Each thread's current application span, which becomes the parent of its events."""

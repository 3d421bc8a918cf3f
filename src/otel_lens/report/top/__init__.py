"""The live view: `board` gathers records, `layout` makes lines of them, and `screen` shows those."""

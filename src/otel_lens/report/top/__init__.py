"""The live view: `board` collects records, `layout` turns them into lines, and `screen` draws the lines."""

"""How far the bandwidth in the exported `lens.file.io` series is from fio's own, at full speed."""

import tempfile

import measure  # noqa: F401
from lab import filesystems

print("| Filesystem |", " | ".join(f"{size} MiB" for size in filesystems.SIZES_MIB), "|")
print("|---" * (1 + len(filesystems.SIZES_MIB)) + "|")
for kind, direct in (("ext4", 1), ("tmpfs", 0), ("fuse", 0), ("overlay", 1)):
    cells = []
    for size in filesystems.SIZES_MIB:
        with getattr(filesystems, kind)() as folder, tempfile.TemporaryDirectory() as scratch:
            exported, logged = filesystems.moved(folder, scratch, size, f"--direct={direct}")
        cells.append(f"{exported / logged - 1:+.2%}")
    print(f"| {kind} |", " | ".join(cells), "|", flush=True)

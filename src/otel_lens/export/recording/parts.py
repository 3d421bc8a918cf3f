"""Renames and deletes the older parts of a recording: FILE.1, FILE.2 and so on. It overwrites nothing."""

import contextlib
import errno
import os
from itertools import count, takewhile
from pathlib import Path

#: However short they are, a recording has no more older parts than this.
MOST_PARTS = 999
#: The room for each kept part of a recording that does not rotate by size.
USUAL_SIZE = 2**30


def shift(path: Path) -> int:
    """Renames FILE to FILE.1, FILE.1 to FILE.2 and so on up to the first free name, and returns how many.

    If that fails, it puts them back and raises OSError.
    """
    taken = 1 + len(_older(path))
    with contextlib.ExitStack() as on_error:
        for number in reversed(range(taken)):
            _rename(path, number, number + 1)
            on_error.callback(_rename, path, number + 1, number)
        on_error.pop_all()
    return taken


def shift_back(path: Path, shifted: int) -> None:
    """Undoes `shift`, once FILE is free again."""
    for number in range(shifted):
        _rename(path, number + 1, number)


def prune(path: Path, keep: int, size: int) -> None:
    """Deletes the parts after the first `keep`, but for those that fit with them in `keep` times `size`.

    So a series of restarts, each with a short part, does not push out all history. A file that is no
    recording stays.
    """
    total = 0
    for number, part in enumerate(_older(path), 1):
        total += part.lstat().st_size
        if number > keep and (total > keep * size or number > MOST_PARTS) and _is_recording(part):
            part.unlink()


def _name(path: Path, number: int) -> Path:
    return path.with_name(f"{path.name}.{number}") if number else path


def _older(path: Path) -> list[Path]:
    """Returns the older parts, up to the first number that is missing."""
    return list(takewhile(os.path.lexists, (_name(path, number) for number in count(1))))


def _rename(path: Path, old: int, new: int) -> None:
    source, target = _name(path, old), _name(path, new)
    if source.is_dir() or os.path.lexists(target):
        raise OSError(errno.EEXIST, f"{(source if source.is_dir() else target).name} is in the way")
    source.rename(target)


def _is_recording(part: Path) -> bool:
    if part.is_symlink() or not part.is_file():
        return False
    with part.open("rb") as file:
        return file.read(4096).lstrip().startswith(b'{"resource')

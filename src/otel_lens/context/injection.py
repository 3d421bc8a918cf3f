"""Puts the injector into the command of `run`. From there it goes on by itself: see injector/injector.h."""

import contextlib
import ctypes
import os
from collections.abc import Iterable, Mapping, Sequence

from otel_lens import context

INJECTOR = context.FOLDER / "otel-lens-injector.so"

_Setter = ctypes.CFUNCTYPE(None, *[ctypes.c_char_p] * 4)


class _Again(str):
    """A name that an environment holds for a second time. The loader takes the last LD_PRELOAD."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


def environment(command: Sequence[str], variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment in which to start `command`, so that every Python beneath it publishes.

    Call it with the ids that the command will have, since they decide which files it can read.
    """
    result = dict(variables)
    handover = result.pop(context.HANDOVER, "")

    def assign(name: bytes, *parts: bytes) -> None:
        key = os.fsdecode(name)
        result[_Again(key) if key == "LD_PRELOAD" and key in result else key] = os.fsdecode(b"".join(parts))
        result[context.HANDOVER] = handover

    entries = _strings(f"{name}={value}" for name, value in result.items())
    with contextlib.suppress(OSError):  # that user cannot read it
        ctypes.CDLL(str(INJECTOR)).otel_lens_prepare(_strings(command), entries, _Setter(assign))
    return result


def _strings(texts: Iterable[str]) -> "ctypes.Array[ctypes.c_char_p]":
    encoded = [*map(os.fsencode, texts), None]
    return (ctypes.c_char_p * len(encoded))(*encoded)

"""ctypes layouts taken from an object's BTF, so that each record is defined in C alone."""

import ctypes
from enum import IntEnum
from typing import Any

from otel_lens.loader.libbpf import checked, library

_INT, _ARRAY, _STRUCT, _ENUM = 1, 3, 4, 6
_SIGNED = {1: ctypes.c_int8, 2: ctypes.c_int16, 4: ctypes.c_int32, 8: ctypes.c_int64}
_UNSIGNED = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}


class Layouts:
    """Reads the structs, enums and constants that one object's C exports.

    In BTF a type is three words (its name, its kind and member count, and its size or underlying type),
    followed by whatever its kind adds.
    """

    def __init__(self, btf: int) -> None:
        self._btf = btf

    def named(self, name: str) -> Any:
        """Returns a struct as a `ctypes.Structure` class, or an enum as an `IntEnum` class."""
        type_id = checked(library().btf__find_by_name(self._btf, name.encode()))
        words = library().btf__type_by_id(self._btf, type_id)
        if words[1] >> 24 & 0x1F != _ENUM:
            return self.numbered(type_id)
        members = range(3, 3 + 2 * (words[1] & 0xFFFF), 2)
        return IntEnum(name, {self._text(words[at]): words[at + 1] for at in members})

    def constant(self, name: str) -> int:
        """Returns a number that the C exports with LENS_EXPORT_CONSTANT."""
        halves = self.named(f"lens_constant_{name}")
        return int(halves[f"{name}__high"] << 32 | halves[f"{name}__low"])

    def numbered(self, type_id: int) -> Any:
        """Returns the ctypes class for the type with this BTF id."""
        words = library().btf__type_by_id(self._btf, type_id)
        name, kind, size = self._text(words[0]), words[1] >> 24 & 0x1F, words[2]
        if kind == _INT:
            return ctypes.c_char if name == "char" else (_SIGNED if words[3] >> 24 & 1 else _UNSIGNED)[size]
        if kind == _ARRAY:
            return self.numbered(words[3]) * words[5]
        if kind == _STRUCT:
            members = range(3, 3 + 3 * (words[1] & 0xFFFF), 3)
            fields = [(self._text(words[at]), self.numbered(words[at + 1])) for at in members]
            struct: Any = type(name, (ctypes.Structure,), {"_fields_": fields})
            offsets = [8 * getattr(struct, field).offset for field, _ in fields]
            if offsets != [words[at + 2] for at in members] or ctypes.sizeof(struct) != size:
                raise TypeError(f"struct {name} has bit fields or packing, which cannot be mirrored")
            return struct
        return self.numbered(words[2])  # a typedef or a qualifier

    def _text(self, offset: int) -> str:
        return str(library().btf__name_by_offset(self._btf, offset).decode())

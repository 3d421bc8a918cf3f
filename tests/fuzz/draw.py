"""Choices made from a fuzzer's bytes, so that small changes to the bytes are small changes to the input."""

import io

EDGES = (0, 1, 2, 3, 23, 255, 4096, 10**6, 10**9, 2**31, 2**32 - 1, 1_800_000_000 * 10**9, 2**63 - 1)


class Draw:
    """Once the bytes are used up, every choice is the first."""

    def __init__(self, data):
        self._data, self._size = io.BytesIO(data), len(data)

    def __bool__(self):
        return self._data.tell() < self._size

    def bytes(self, size):
        return self._data.read(size).ljust(size, b"\0")

    def below(self, bound):
        return int.from_bytes(self.bytes((bound - 1).bit_length() + 7 >> 3), "little") % bound

    def one_of(self, choices):
        choices = list(choices)
        return choices[self.below(len(choices))]

    def whole(self, bits=64):
        """Mostly a number at some edge."""
        return (self.one_of(EDGES) if self.below(8) < 7 else self.below(2**bits)) % 2**bits

    def text(self):
        return self.bytes(self.below(12)).decode(errors="replace")

"""How a fact declares that it can be added up over a command's whole life.

A fact is a frozen dataclass in which a probe hands its rules what does not fit in a tally.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import TypeVar

Fact = TypeVar("Fact", bound="Summable")


class Summable(ABC):
    """A fact that holds amounts. Rules that judge a whole life see only facts of this kind."""

    __slots__ = ()

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """What the fact is about. Facts of one class with equal identities are added together."""

    @classmethod
    @abstractmethod
    def summed(cls: type[Fact], facts: Sequence[Fact]) -> Fact:
        """Returns the sum of one or more facts, with the identity of the first."""

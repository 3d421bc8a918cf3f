"""The rule on a rank that keeps the others waiting. Each library's signal adds its own way to find one."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from otel_lens.semconv.collectives import COLLECTIVE_STRAGGLER
from otel_lens.verdicts.rule import Find, Finding, Limits, Wording, rule
from otel_lens.verdicts.window import Source, Window


class Library(NamedTuple):
    """What a communication library's signal contributes to the rule."""

    probe: str
    reads: tuple[Source, ...]
    wording: Mapping[str, Wording]
    find: Find


_libraries: list[Library] = []


def add_library(library: Library, *, main: bool = False) -> None:
    """Makes the rule judge one more library. Call it when the library's rules are imported.

    The `main` library comes first, and its probe is the one whose lost events mark a verdict lossy. Without
    one, the first that was added takes its place.
    """
    _libraries.insert(0 if main else len(_libraries), library)
    _declare()


def _collective_straggler(window: Window, limits: Limits) -> Iterator[Finding]:
    for library in _libraries:
        yield from library.find(window, limits)


def _declare() -> None:
    """Declares the rule for the libraries so far. With none it never runs, but its settings stay valid."""
    probe, *other_probes = [library.probe for library in _libraries] or [""]
    rule(
        COLLECTIVE_STRAGGLER,
        probe=probe,
        other_probes=tuple(other_probes),
        reads=tuple(source for library in _libraries for source in library.reads),
        measure="Percent of the time that a host's other ranks wait for one that is mostly last",
        caution=10,
        warning=50,
        wording={case: wording for library in _libraries for case, wording in library.wording.items()},
        whole_life=False,
    )(_collective_straggler)


_declare()

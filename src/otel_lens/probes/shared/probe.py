"""What a probe declares."""

import errno
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from otel_lens.bpf import Kernel
from otel_lens.model import Attributes, Batch, LensError
from otel_lens.model.settings import Setting, Settings, duration


def errno_name(number: int) -> str:
    return errno.errorcode.get(number, "_OTHER")


@dataclass(frozen=True)
class Signal:
    """One kind of event that a probe's C records with `lens_record` or `lens_count`."""

    #: Its name in `semconv`.
    name: str
    #: The C enumerator that numbers it, and the C struct in its detail.
    number: str
    detail: str
    #: From that struct to the span's name and the attributes of span and tally alike.
    describe: Callable[[Any], tuple[str, Attributes]]
    error_name: Callable[[int], str] = errno_name
    #: The span attributes that take the events' bytes and queue time, if they have any.
    size: str | None = None
    queue_time: str | None = None


def slow(probe: str, default: str, event: str) -> Setting:
    return Setting(f"{probe}.slow", duration, default, f"{event} slower than this is a span of its own.")


class Probe:
    """Loads `bpf/<name>.bpf.c`, whose `enum <name>_signal` numbers its signals."""

    name: ClassVar[str]
    default: ClassVar[bool] = True
    settings: ClassVar[tuple[Setting, ...]] = ()
    #: Hooks that it can do without, and what goes unseen then.
    optional_hooks: ClassVar[tuple[str, ...]] = ()
    unseen_without: ClassVar[str] = ""

    def __init__(self, kernel: Kernel, settings: Settings) -> None:
        self.object = kernel.open(self.name)
        self.blind_spots = [
            LensError(f"{error.cause}, so {self.unseen_without}", error.remedy)
            for error in kernel.start(self.object, self.optional_hooks)
        ]

    def signals(self) -> tuple[Signal, ...]:
        return ()

    def collect(self, batch: Batch) -> None:
        """Adds what the shared tables do not hold. The batch has their tallies and intervals already."""

"""What a probe declares, and what it is given."""

import contextlib
import errno
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from otel_lens.loader import Kernel
from otel_lens.model import Attributes, Batch, Interval, LensError, Owner
from otel_lens.model.settings import Setting, Settings, duration
from otel_lens.sensor.discovery import Discovery
from otel_lens.sensor.losses import Losses
from otel_lens.sensor.notices import Notices
from otel_lens.sensor.owners import Owners
from otel_lens.sensor.scope import Scope


def errno_name(number: int) -> str:
    return "EOPNOTSUPP" if number == errno.EOPNOTSUPP else errno.errorcode.get(number, "_OTHER")


@dataclass(frozen=True)
class EventKind:
    """One kind of event that a probe's C records with `lens_record` or `lens_count`."""

    #: Its name in `semconv`, which begins with the probe's.
    name: str
    #: The C enumerator that numbers it, and the C struct in its detail.
    number: str
    detail: str
    #: From that struct to the span's name and the attributes of span and tally alike. It is cached.
    describe: Callable[[Any], tuple[str, Attributes]]
    error_name: Callable[[int], str] = errno_name
    #: The span attributes that take the events' bytes and queue time, if they have any.
    size: str | None = None
    queue_time: str | None = None
    #: The C struct in its note, and the attributes that a span gets from it.
    note: tuple[str, Callable[[Owner, Any], Attributes]] | None = None


def slow(probe: str, default: str, event: str) -> Setting:
    return Setting(f"{probe}.slow", duration, default, f"{event} slower than this is a span of its own.")


@dataclass(frozen=True)
class Shared:
    settings: Settings
    kernel: Kernel
    scope: Scope
    owners: Owners
    notices: Notices
    discovery: Discovery
    losses: Losses
    #: Closed when the agent ends, before the kernel's objects are.
    held: contextlib.ExitStack
    #: Set once threads that use our publisher announce themselves before their first span, as under `run`.
    announcing: threading.Event = field(default_factory=threading.Event)


class Probe:
    """Loads `bpf/<name>.bpf.c`, whose `enum <name>_events` numbers its kinds of event."""

    name: ClassVar[str]
    default: ClassVar[bool] = True
    #: It serves the other probes, so it is tried whichever of them are named.
    always: ClassVar[bool] = False
    #: The probes whose observations it reads. They are tried with it, and collect before it.
    reads_probes: ClassVar[tuple[str, ...]] = ()
    #: It attaches as soon as it starts, so its C can be loaded beforehand, beside the others'.
    eager: ClassVar[bool] = False
    #: Its C also compiles under BCC.
    bcc: ClassVar[bool] = False
    settings: ClassVar[tuple[Setting, ...]] = ()
    #: Groups of hooks that it can do without, by what goes unseen then.
    optional_hooks: ClassVar[dict[str, tuple[str, ...]]] = {}

    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        #: What it cannot see on this host, for `check`.
        self.blind_spots: list[LensError] = []
        self.object = shared.kernel.open(self.name)
        self.start()

    def start(self) -> None:
        """Attaches, or raises LensError. A probe that extends it prepares its own state here."""
        for unseen, error in self.shared.kernel.start(self.object, self.optional_hooks).items():
            self.blind_spots.append(LensError(f"{error.cause}, so {unseen}", error.remedy))

    def known_blind_spots(self) -> list[LensError]:
        """Those that it can name now, without waiting: the loop asks."""
        return self.blind_spots

    def event_kinds(self) -> tuple[EventKind, ...]:
        return ()

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        """The environment for the command that `run` is about to start."""
        return variables

    def finish(self) -> None:
        """Called once, before the last tick."""

    def prepare(self) -> None:
        """Called each tick before events are given their owners."""

    def collect(self, batch: Batch) -> None:
        """Adds what the shared tables do not hold. The batch has their tallies and intervals already."""

    def withdraw(self, batch: Batch, dropped: list[Interval]) -> None:
        """Takes out of the batch what depends on the spans that the budget dropped."""

"""Remembers what has been read from recordings, however large they are, so that nothing is counted twice."""

import pickle
import sqlite3
from collections.abc import Hashable
from dataclasses import dataclass

from otel_lens.model import Totals
from otel_lens.model.bounded import BoundedDict

#: How many series' running totals are kept at hand. It is more than one agent ever has at once.
SERIES = 40_000

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -4096;
    CREATE TABLE seen (time, hash, PRIMARY KEY (time, hash)) WITHOUT ROWID;
    CREATE TABLE totals (hash INTEGER PRIMARY KEY, total);
    BEGIN;
"""


@dataclass(slots=True)
class RunningTotal:
    """A series' value at its latest point, and the periods of it that have been counted."""

    #: The number of the file or part that gave it.
    source: int
    since_ns: int
    time_ns: int
    value: int | float | Totals
    #: The periods besides that from `since_ns` to `time_ns`, as parts may be read in any order.
    other_periods: tuple[tuple[int, int], ...] = ()


class Memory:
    """Holds the items that were seen, and each series' latest total. Any method may raise `sqlite3.Error`.

    SQLite keeps a nameless database in its cache, and moves what does not fit to a private temporary file.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("", isolation_level=None)
        self._cursor = self._database.executescript(_SCHEMA)
        self._totals: BoundedDict[Hashable, RunningTotal] = BoundedDict(SERIES, self._put_away)

    def is_new(self, time_ns: int, item: Hashable) -> bool:
        """Returns whether this is the first call for that item and time."""
        insert = "INSERT OR IGNORE INTO seen VALUES (?, ?)"
        return self._cursor.execute(insert, (time_ns, hash(item))).rowcount == 1

    def has(self, time_ns: int, item: Hashable) -> bool:
        """Returns whether `is_new` has been called for that item and time."""
        select = "SELECT 1 FROM seen WHERE time = ? AND hash = ?"
        return self._cursor.execute(select, (time_ns, hash(item))).fetchone() is not None

    def total(self, series: Hashable) -> RunningTotal | None:
        """Returns a series' total, which may be changed in place until the next call."""
        if (known := self._totals.get(series)) or len(self._totals) < SERIES:
            return known
        row = self._cursor.execute("SELECT total FROM totals WHERE hash = ?", (hash(series),)).fetchone()
        if row:
            known = self._totals[series] = pickle.loads(row[0])
        return known

    def keep(self, series: Hashable, total: RunningTotal) -> None:
        self._totals[series] = total

    def close(self) -> None:
        self._database.close()

    def _put_away(self, series: Hashable, total: RunningTotal) -> None:
        self._cursor.execute("REPLACE INTO totals VALUES (?, ?)", (hash(series), pickle.dumps(total)))

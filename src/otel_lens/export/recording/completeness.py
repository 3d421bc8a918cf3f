"""Works out from the lines that were read whether each recording is all there."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from otel_lens.export.recording.decoder import Line
from otel_lens.model.gaps import Gap
from otel_lens.semconv.agent import HEARTBEAT, MEMORY
from otel_lens.semconv.common import DROPPED
from otel_lens.semconv.recording import BASELINE_TIME, CONTINUED, FORMAT_VERSION, LINES, START_TIME

#: How closely the exports of an agent that is not held up follow their schedule.
_JITTER_NS = 3 * 10**6


@dataclass(slots=True)
class _Stretch:
    """The lines of one file that belong to one recording or part. A Collector's file is one stretch."""

    file: str
    #: The lines that mark its beginning and end, if it has them.
    first: Line | None = None
    last: Line | None = None
    #: How many lines of data it has, and how many of them no other stretch had before.
    lines: int = 0
    new_lines: int = 0
    #: The hash of its first line of data, and the time of its latest.
    opening: int = 0
    end_ns: int = 0
    #: Whether it stops in the middle of a line, and whether its file is still being written.
    torn: bool = False
    growing: bool = False
    write_failed: bool = False

    # What shows the end of a recording of release 0.1.0, which has no last line.
    has_spans: bool = False
    has_closing_span: bool = False
    has_heartbeat: bool = False
    ends_with_metrics: bool = False
    #: The time of its latest metrics, and of the latest that include the agent's own.
    metrics_ns: int = 0
    vitals_ns: int = 0
    #: The time that its last export of metrics covers, and that the one before does.
    step_ns: int = 0
    earlier_step_ns: int = 0

    @property
    def baseline_ns(self) -> int:
        """When the part before it ended, or 0 if there is none."""
        return self.first.facts.get(BASELINE_TIME, 0) if self.first else 0

    def add(self, line: Line) -> None:
        self.lines += 1
        self.new_lines += line.is_new
        self.opening = self.opening or line.hash
        self.end_ns = max(self.end_ns, line.time_ns)
        self.write_failed |= line.write_failed
        self.has_spans |= not line.metrics
        self.has_closing_span |= line.has_closing_span
        self.has_heartbeat |= HEARTBEAT.name in line.metrics
        self.ends_with_metrics = bool(line.metrics)
        if line.metrics - {DROPPED.name}:
            if self.metrics_ns < line.time_ns:
                since_ns = self.metrics_ns or line.series_start_ns
                self.earlier_step_ns, self.step_ns = self.step_ns, line.time_ns - since_ns
            self.metrics_ns = line.time_ns
        if MEMORY.name in line.metrics:
            self.vitals_ns = line.time_ns

    def identity(self) -> Hashable:
        """Returns what it has in common with its copies, whether they are shorter or longer."""
        if (mark := self.first or self.last) and START_TIME in mark.facts:
            return mark.writer, mark.facts[START_TIME]
        return self.first and self.first.hash, self.opening or self.file

    def lacks_its_end(self) -> bool:
        """Returns whether a stretch with no last line is known to stop before its recording did."""
        if self.torn or not self.first:
            return self.torn
        if START_TIME in self.first.facts:
            return True
        if self.first.begins_job:
            return not self.has_closing_span
        if self.has_heartbeat:
            return not self.ends_with_metrics or self._ends_on_schedule()
        if not self.vitals_ns:  # Nothing shows that it kept the schedule of `agent` or `run`.
            return not self.ends_with_metrics
        # A `run` that lasts a second exports then, and again at its end. With spans off it has no `run` span.
        only_first = not self.earlier_step_ns and 10**9 <= self.step_ns < 1.5 * 10**9
        ended = self.has_closing_span or not (self.has_spans or only_first or self._ends_on_schedule())
        return not (ended and self.ends_with_metrics and self.vitals_ns == self.metrics_ns)

    def _ends_on_schedule(self) -> bool:
        """Returns whether its last metrics were a regular export. The final ones come between two ticks."""
        interval_ns = round(self.earlier_step_ns, -9)
        return interval_ns > 0 and abs(self.step_ns - interval_ns) < _JITTER_NS


class Completeness:
    """Takes the lines of each file between `begin_file` and `end_file`, and then gives the `gaps`."""

    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []
        self._foreign: list[Gap] = []
        self._current = _Stretch("")
        self._file_is_ours = False
        #: Whether any line was from otel-lens.
        self.saw_ours = False

    @property
    def is_unfinished(self) -> bool:
        """Whether the current file has a recording whose last line has not been read."""
        return bool(self._current.first or self._current.torn)

    def begin_file(self, name: str) -> None:
        self._current, self._file_is_ours = _Stretch(name), False

    def add(self, line: Line) -> None:
        if not line.writer:
            return
        self.saw_ours = self._file_is_ours = True
        if FORMAT_VERSION in line.facts:
            self._end_stretch()
            self._current.first = line
        elif LINES in line.facts:
            first = self._current.first
            if first and first.facts.get(START_TIME) != line.facts.get(START_TIME):
                self._end_stretch()
            self._current.last = line
            self._end_stretch()
        else:
            self._current.add(line)

    def tear(self) -> None:
        """Notes that the current recording stops in the middle of a line."""
        self._current.torn = True

    def end_file(self, *, growing: bool) -> None:
        if not self._file_is_ours and not self._current.torn:
            self._foreign.append(Gap("foreign", self._current.file))
        self._current.growing = growing
        self._end_stretch()

    def gaps(self) -> Iterator[Gap]:
        """Yields what is missing. What one file lacks is not missing if a copy of it has it."""
        recordings: defaultdict[Hashable, list[_Stretch]] = defaultdict(list)
        for stretch in self._stretches:
            recordings[stretch.identity()].append(stretch)
        baselines = {one.baseline_ns for one in self._stretches} - {0}
        rotations = {one.metrics_ns for one in self._stretches if one.metrics_ns != one.baseline_ns}
        for copies in recordings.values():
            longest = max(copies, key=lambda one: (one.growing, one.lines, not one.torn))
            file, end_ns = longest.file, max(one.end_ns for one in copies)
            followed = max(one.metrics_ns for one in copies) in baselines - {longest.baseline_ns}
            if longest.baseline_ns and longest.baseline_ns not in rotations:
                yield Gap("earlier", file, longest.baseline_ns)
            if last := next((one.last for one in copies if one.last), None):
                if self._lines_found(copies) < last.facts[LINES]:
                    yield Gap("lost", file)
                if last.facts.get(CONTINUED) and not followed:
                    yield Gap("later", file, end_ns)
                continue
            if any(one.write_failed and one.first for one in copies):
                yield Gap("lost", file)
            if longest.growing:
                yield Gap("growing", file, end_ns)
            elif longest.lacks_its_end() and not followed:
                yield Gap("cut", file, end_ns)
        yield from self._foreign

    def _lines_found(self, copies: list[_Stretch]) -> int:
        """Returns how many of a recording's lines were read, from one copy or from pieces of it."""
        pieces = sum(one.new_lines for one in copies)
        if any(one.last and not one.first for one in copies):  # The pieces in its middle have no mark.
            pieces += sum(one.new_lines for one in self._stretches if not one.first and not one.last)
        return max(pieces, *(one.lines for one in copies))

    def _end_stretch(self) -> None:
        stretch = self._current
        if stretch.first or stretch.last or stretch.lines or stretch.torn:
            self._stretches.append(stretch)
        self._current = _Stretch(stretch.file)

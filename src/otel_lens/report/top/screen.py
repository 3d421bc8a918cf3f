"""Draws `top` with curses, and handles keys and resizing. curses restores the terminal, on Ctrl-Z too."""

import contextlib
import curses
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator

from rich.cells import cell_len, set_cell_size

from otel_lens.lang import Translator
from otel_lens.model import LensError
from otel_lens.model.records import Record
from otel_lens.report.top.board import Board
from otel_lens.report.top.grid import BARS
from otel_lens.report.top.layout import Frame, Layout, Watching
from otel_lens.report.top.lines import Line, Style, StyledText

KEPT_MESSAGES = 20

_POLL_MS = 200
_COLOURS: dict[Style, int] = {
    "accent": curses.COLOR_CYAN,
    "ok": curses.COLOR_GREEN,
    "caution": curses.COLOR_YELLOW,
    "warning": curses.COLOR_RED,
}
_IN_ASCII = str.maketrans(BARS + "µ…×↑↓", "_.:-=+*#u~x^v")
_WITHOUT_TOP = "`otel-lens agent --duration 60 --output FILE`, and then `otel-lens report FILE`"


def require_terminal() -> None:
    """Raises `LensError` unless input and output are a terminal that can move its cursor."""
    if not (os.isatty(0) and os.isatty(1)):
        raise LensError("`otel-lens top` needs a terminal", f"Without one, use {_WITHOUT_TOP}")
    with contextlib.suppress(curses.error):
        curses.setupterm()
        if curses.tigetstr("cup"):
            return
    raise LensError(
        f"`otel-lens top` cannot draw on a terminal of type {os.environ.get('TERM', '')!r}",
        f"Set TERM=xterm-256color, or use {_WITHOUT_TOP}",
    )


class _LogCapture(logging.Handler):
    """Keeps the latest log records, which would spoil the screen if they were printed."""

    def __init__(self) -> None:
        super().__init__()
        self.records: deque[logging.LogRecord] = deque(maxlen=KEPT_MESSAGES)

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)

    @contextlib.contextmanager
    def diverted(self) -> Iterator[None]:
        """Captures log records while the block runs, then passes those kept to the usual handlers."""
        root = logging.getLogger()
        usual, root.handlers = root.handlers, [self]
        try:
            yield
        finally:
            root.handlers = usual
            for record in list(self.records):
                root.handle(record)


class Screen:
    """The interactive display. `add` and `close` may be called from other threads than `show`."""

    def __init__(self, _: Translator) -> None:
        self._ = _
        self._board, self._lock = Board(), threading.Lock()
        self._messages = _LogCapture()
        self._began = time.monotonic()
        self._closed = False
        self._scrolled = 0
        self._in_full = False

    def start_clock(self) -> None:
        """Restarts the clock. Call it as watching begins, so that metrics arrive just after each second."""
        self._began = time.monotonic()

    def add(self, record: Record) -> None:
        with self._lock:
            self._board.add(record, int(time.monotonic() - self._began))

    def close(self) -> None:
        self._closed = True

    def show(self, watching: Watching) -> None:
        """Runs the display until the user quits, the terminal goes away, or `close` is called."""
        with self._messages.diverted(), contextlib.suppress(curses.error):  # A lost terminal cannot be reset.
            curses.wrapper(self._loop, Layout(self._board, watching, self._))

    def _loop(self, window: curses.window, layout: Layout) -> None:
        styles, drawn = _styles(), None
        window.timeout(_POLL_MS)
        while not self._closed and os.isatty(0):
            height, width = window.getmaxyx()
            now = int(time.monotonic() - self._began)
            with self._lock:
                if changed := (state := (self._board.latest(now), height, width, self._in_full)) != drawn:
                    self._board.forget(now)
                    messages = [record.getMessage() for record in list(self._messages.records)]
                    frame, drawn = layout.frame(now, messages, width, height - 1, self._in_full), state
            if changed:
                self._draw(window, frame, styles)
            if (key := window.getch()) in (ord("q"), ord("Q")):
                return
            if key == ord("v"):
                self._in_full, self._scrolled = not self._in_full, 0
            elif key == curses.KEY_RESIZE:
                drawn = None
            elif key != curses.ERR:
                self._scrolled += _scroll_distance(key, height - len(frame.heading) - 2, len(frame.body))
                window.clearok(key == ord("L") & 0x1F)
                self._draw(window, frame, styles)

    def _draw(self, window: curses.window, frame: Frame, styles: dict[Style, int]) -> None:
        _, (height, width) = self._, window.getmaxyx()
        room = max(height - len(frame.heading) - 1, 0)
        self._scrolled = max(min(self._scrolled, len(frame.body) - room), 0)
        body = frame.body[self._scrolled : self._scrolled + room]
        keys = [StyledText("q ", "accent"), StyledText(_("quit"), "faint")]
        if frame.crowded:
            keys += [
                StyledText("  v ", "accent"),
                StyledText(_("less") if self._in_full else _("all next steps"), "faint"),
            ]
        if len(frame.body) > room:
            below = len(frame.body) - self._scrolled - room
            more = (
                StyledText(_("{count:#line} below", count=below), "bold")
                if below
                else StyledText(_("scroll"), "faint")
            )
            keys += [StyledText("  ↑↓ ", "accent"), more]
        window.erase()
        for y, line in (*enumerate([*frame.heading, *body][: height - 1]), (height - 1, keys)):
            _put(window, y, line, width, styles)
        window.refresh()


def _scroll_distance(key: int, page: int, whole: int) -> int:
    """Returns how many lines a key scrolls down, which is negative for up and 0 for any other key."""
    for keys, steps in (
        ((curses.KEY_DOWN, ord("j")), 1),
        ((curses.KEY_UP, ord("k")), -1),
        ((curses.KEY_NPAGE, ord(" ")), page),
        ((curses.KEY_PPAGE, ord("b")), -page),
        ((curses.KEY_END, ord("G")), whole),
        ((curses.KEY_HOME, ord("g")), -whole),
    ):
        if key in keys:
            return steps
    return 0


def _styles() -> dict[Style, int]:
    """Hides the cursor, sets up colours if they are wanted, and returns each style's curses attributes."""
    styles: dict[Style, int] = {"bold": curses.A_BOLD, "faint": curses.A_DIM, "warning": curses.A_BOLD}
    with contextlib.suppress(curses.error):
        curses.curs_set(0)
    if curses.has_colors() and not os.environ.get("NO_COLOR"):
        with contextlib.suppress(curses.error):
            curses.use_default_colors()
            for pair, (style, colour) in enumerate(_COLOURS.items(), 1):
                curses.init_pair(pair, colour, -1)
                styles[style] = styles.get(style, 0) | curses.color_pair(pair)
    return styles


def _put(window: curses.window, y: int, line: Line, width: int, styles: dict[Style, int]) -> None:
    """Draws a line on row `y`, cut to the width, and in ASCII if the terminal does not take UTF-8."""
    x = 0
    for text, style in line:
        if window.encoding.lower() != "utf-8":
            text = text.translate(_IN_ASCII).encode("ascii", "replace").decode()
        text = set_cell_size(text, min(cell_len(text), width - x))
        with contextlib.suppress(curses.error):  # Raised at the last cell, or if the terminal has shrunk.
            window.addstr(y, x, text, styles.get(style, 0))
        x += cell_len(text)

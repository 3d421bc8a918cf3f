"""The controlling terminal, which one process group at a time may read."""

import contextlib
import os


class Terminal:
    """This process's controlling terminal. It is false, and does nothing, if there is none."""

    def __init__(self) -> None:
        self._fd = -1
        with contextlib.suppress(OSError):
            self._fd = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)

    def __bool__(self) -> bool:
        return self._fd >= 0

    def hand_over(self, holder: int, to: int) -> bool:
        """Puts the group `to` in the foreground if `holder` is there. Returns whether `to` is there now.

        SIGTTOU must be blocked.
        """
        try:
            if os.tcgetpgrp(self._fd) == holder:
                os.tcsetpgrp(self._fd, to)
            return os.tcgetpgrp(self._fd) == to
        except OSError:
            return False

"""A real terminal: tmux, on a socket of its own, running a shell."""

import contextlib
import os
import subprocess
import tempfile
import time

PATIENCE_S = 90


@contextlib.contextmanager
def opened(width, height, env=None):
    with tempfile.TemporaryDirectory() as folder:
        terminal = Terminal(
            f"{folder}/socket", {**os.environ, "LC_ALL": "C.UTF-8", "PS1": "$ ", **(env or {})}
        )
        terminal.tmux("new-session", "-d", "-x", width, "-y", height, "bash", "--norc", "+o", "history")
        try:
            terminal.wait_for("$")
            yield terminal
        finally:
            terminal.tmux("kill-server")


class Terminal:
    def __init__(self, socket, env):
        self._socket, self._env = socket, env

    def tmux(self, *arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-S", self._socket, *map(str, arguments)]
        return subprocess.run(
            command, env=self._env, check=True, capture_output=True, encoding="utf-8"
        ).stdout

    def enter(self, line):
        self.tmux("send-keys", "-l", line)
        self.press("Enter")

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def resize(self, width, height):
        self.tmux("resize-window", "-x", width, "-y", height)

    def state(self, name):
        return self.tmux("display-message", "-p", f"#{{{name}}}").strip()

    def text(self):
        return self.tmux("capture-pane", "-p")

    def wait_for(self, *wanted):
        """The screen, once it holds each text and passes each function."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            text = self.text()
            if all(one(text) if callable(one) else one in text for one in wanted):
                return text
            assert time.monotonic() < deadline, f"{wanted} never showed in:\n{text}"
            time.sleep(0.1)

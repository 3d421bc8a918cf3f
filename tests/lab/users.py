"""Ordinary users, who exist only in a mount namespace of the test's own."""

import contextlib
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
UNIT = CHECKOUT / "deploy/systemd/otel-lens.service"
IDS = {"otel-lens": 61001, "alice": 61002}
ALICES_TEAM = 61003


def directive(name, file=UNIT):
    lines = (line.partition("=") for line in file.read_text().splitlines())
    return [word for key, _, value in lines if key == name for word in value.split()]


CAPABILITIES = frozenset(directive("AmbientCapabilities"))


def _opened_up():
    """Shell lines that lead everyone to Python and the checkout, which may lie in root's closed home."""
    needed = {Path(sys.base_prefix).resolve(), CHECKOUT}
    for closed in sorted({up for path in needed for up in path.parents if not up.stat().st_mode & 1}):
        yield f"exec 9<{shlex.quote(str(closed))}; mount -t tmpfs -o mode=755 none {shlex.quote(str(closed))}"
        for path in sorted(path for path in needed if closed in path.parents):
            source, target = (
                shlex.quote(str(to / path.relative_to(closed))) for to in (Path("/proc/self/fd/9"), closed)
            )
            yield f"mkdir -p {target}; mount --no-canonicalize --bind {source} {target}"
    yield "exec 9<&-"


class Users:
    """`folder` is open to all, and `home` is alice's and closed to others. She may use sudo."""

    def __init__(self, folder):
        self.folder, self.home = folder, folder / "alice"
        folder.chmod(0o1777)
        files = {
            "passwd": "root:*:0:0::/root:/bin/sh\n"
            + "".join(f"{name}:*:{uid}:{uid}::{folder / name}:/bin/sh\n" for name, uid in IDS.items()),
            "group": f"root:x:0:\nteam:x:{ALICES_TEAM}:alice\n"
            + "".join(f"{name}:x:{uid}:\n" for name, uid in IDS.items()),
            "sudoers": "Defaults !fqdn, !syslog, !pam_session\nalice ALL=(root) NOPASSWD:SETENV: ALL\n",
        }
        script = ["set -e", *_opened_up()]
        for name, text in files.items():
            (folder / name).write_text(text)
            script.append(f"mount --bind {folder / name} /etc/{name}")
        self.home.mkdir(0o700)
        self.give_alice(self.home)
        #: Runs a command as root, where the users exist.
        self.root = ["unshare", "--mount", "sh", "-c", "\n".join([*script, 'exec "$@"']), "sh"]
        self.alice = self.named("alice")

    def give_alice(self, path):
        shutil.chown(path, IDS["alice"], IDS["alice"])

    def named(self, name, capabilities=None):
        """Runs a command as that user. Capabilities are given as systemd gives them."""
        become = [*self.root, "setpriv", f"--reuid={name}", f"--regid={name}", "--init-groups"]
        if capabilities is None:
            return become
        listed = ",".join(["-all", *(f"+{one.removeprefix('CAP_').lower()}" for one in capabilities)])
        sets = (f"--{which}={listed}" for which in ("inh-caps", "ambient-caps", "bounding-set"))
        return [*become, *sets, "--no-new-privs"]

    def agent(self, capabilities=CAPABILITIES):
        """As the systemd unit's user."""
        return self.named(*directive("User"), capabilities)


@contextlib.contextmanager
def made():
    with tempfile.TemporaryDirectory(prefix="otel-lens-users-") as folder:
        yield Users(Path(folder))

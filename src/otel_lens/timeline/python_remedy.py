"""Works out, for `check --pid`, the step that would make a Python process publish its spans."""

import os
import re
import shlex
import stat
from collections.abc import Mapping
from pathlib import Path

from otel_lens import context
from otel_lens.context.injection import INJECTOR
from otel_lens.workload import mappings

#: CPython's executable or library, with its version and `t` if it is free-threaded.
_INTERPRETER = re.compile(r"(?:lib)?python(\d)\.(\d+)(t?)[dm]?(?:\.so.*)?")
_OLDEST = (3, 9)
_INSTRUMENT = "opentelemetry/instrumentation/auto_instrumentation"
_OPTIONS_END, _OPTIONS_WITH_VALUE = "cm", "WX"
#: With any of these, Python runs no `sitecustomize` from PYTHONPATH.
_ISOLATING = "EIS"


def remedy(pid: int, mapped: list[mappings.Mapping], variables: Mapping[str, str]) -> str | None:
    """Returns the remedy, or None if the process is not Python. Raises OSError if it has exited."""
    names = {mapping.name for mapping in mapped}
    builds = [found for name in names if (found := _INTERPRETER.fullmatch(name))]
    if not builds and not any(name.startswith(("python", "libpython", "libpypy")) for name in names):
        return None
    if any(name.startswith(("ld-musl-", "libpypy")) for name in names) or any(
        (int(build[1]), int(build[2])) < _OLDEST or build[3] for build in builds
    ):
        return "Run it on CPython 3.9 or later, with the GIL and glibc, or start it with TRACEPARENT set"

    entries = [entry for entry in variables.get("PYTHONPATH", "").split(os.pathsep) if entry]
    instrumented = any(entry.endswith(_INSTRUMENT) for entry in entries)
    provider = "an OpenTelemetry SDK TracerProvider"
    if instrumented:
        provider += ", which opentelemetry-instrument makes only if opentelemetry-distro is installed"
    options = _isolating_options(pid)
    present = INJECTOR.name in names or _has_publisher(pid, entries, instrumented)
    if present and not options:
        return (
            f"It has the publisher, so give it {provider}. If it has one, start it with PYTHONVERBOSE=1, "
            "and a line that begins `# otel-lens` says what went wrong"
        )
    steps = [f"without Python's {' and '.join(options)}"] if options else []
    copy = ""
    if not present:
        readable = _can_read(pid, context.LIBRARY)
        folder = shlex.quote(str(context.FOLDER)) if readable else "FOLDER"
        steps.append(f"with `PYTHONPATH={folder}${{PYTHONPATH:+:$PYTHONPATH}}` in its environment")
        if not readable:
            copy = f"It cannot read the publisher, so copy {context.FOLDER} to a FOLDER that it can. "
        elif not _is_under_run(pid) and _shares_our_mounts(pid):
            steps[-1] += ", or under `otel-lens run --`"
    return f"{copy}Start it again {', and '.join(steps)}. It also needs {provider}"


def _arguments(pid: int) -> list[str]:
    return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")


def _status(pid: int) -> dict[str, list[str]]:
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").split("\n")
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def _isolating_options(pid: int) -> list[str]:
    """Returns the options on the interpreter's command line that keep the publisher out."""
    if not os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python"):
        return []
    letters, words = "", iter(_arguments(pid)[1:])
    for word in words:
        if not (found := re.match(f"-([^-{_OPTIONS_END}{_OPTIONS_WITH_VALUE}]*)(.?)(.?)", word)):
            break
        letters += found[1]
        if found[2] and found[2] not in _OPTIONS_WITH_VALUE:
            break
        if found[2] and not found[3]:
            next(words, None)
    return [f"-{letter}" for letter in _ISOLATING if letter in letters]


def _has_publisher(pid: int, entries: list[str], instrumented: bool) -> bool:
    """Returns whether PYTHONPATH has a copy of the publisher's folder that Python would have used."""
    for entry in map(Path, entries):
        if _can_read(pid, entry / context.LIBRARY.relative_to(context.FOLDER)):
            return True
        if not instrumented and _can_read(pid, entry / "sitecustomize.py"):
            break
    return False


def _can_read(pid: int, path: Path) -> bool:
    """Returns whether the process has the file, and its mode and its folders' let the process read it."""
    status = _status(pid)
    uid, groups = int(status["Uid"][-1]), {*map(int, [status["Gid"][-1], *status["Groups"]])}
    start = f"/proc/{pid}/{'root' if path.is_absolute() else 'cwd'}"
    for step, wanted in (*((folder, stat.S_IXOTH) for folder in path.parents), (path, stat.S_IROTH)):
        try:
            found = os.stat(f"{start}/{step}")
        except OSError:
            return False
        shift = 6 if found.st_uid == uid else 3 if found.st_gid in groups else 0
        if uid and not found.st_mode >> shift & wanted:
            return False
    return True


def _is_under_run(pid: int) -> bool:
    while pid := int(_status(pid)["PPid"][0]):
        words = [os.path.basename(word) for word in _arguments(pid)[:4]]
        if "run" in words and {"otel-lens", "otel_lens"}.intersection(words):
            return True
    return False


def _shares_our_mounts(pid: int) -> bool:
    return os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt")

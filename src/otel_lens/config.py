"""The settings in force: defaults, then the TOML file, then `OTEL_LENS_*` variables, then flags."""

import difflib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from otel_lens import verdicts
from otel_lens.model import LensError
from otel_lens.model.settings import Setting, Settings, choice, number
from otel_lens.probes import PROBES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_BYTES = 1 << 20
_PREFIX = "OTEL_LENS_"
_FILE_VARIABLE = "OTEL_LENS_CONFIG"
#: Kubernetes sets such variables for any Service whose name begins with otel-lens.
_NOT_OURS = re.compile(r"_(SERVICE_HOST|PORT)(_|$)")


def _probes(value: object) -> dict[str, bool]:
    """Each probe, and whether it must load: one that is named must, one of the default need not."""
    words = [str(word).strip() for word in (value if isinstance(value, list) else str(value).split(","))]
    default = "default" in words or all(word.startswith("+") for word in words)
    wanted = {
        name: False
        for name, probe in PROBES.items()
        if probe.always or "all" in words or (default and probe.default)
    }
    named = [word.removeprefix("+") for word in words if word not in ("all", "default")]
    if not words or set(named) - set(PROBES):
        raise ValueError(f"probes from {', '.join(PROBES)}, or `all`")
    wanted |= dict.fromkeys(named, True)
    return {need: False for name in wanted for need in PROBES[name].needs} | wanted


def _path(value: object) -> Path | None:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("a file's path")
    return Path(value) if value else None


SETTINGS = {
    setting.key: setting
    for setting in (
        Setting("probes", _probes, "default", "Which probes to load. `+name` adds one to the default."),
        Setting("loader", choice("libbpf", "bcc"), "libbpf", "`libbpf`, or `bcc` for a kernel without BTF."),
        Setting("lang", choice("en", "ja"), "en", "The language of verdicts and reports: `en` or `ja`."),
        Setting("output", _path, "", "A file to record to."),
        Setting(
            "spans.level",
            choice("off", "verdicts", "traced", "all"),
            "traced",
            "Which events become spans: `off`, `verdicts`, `traced` or `all`. Under `run`, `all`.",
        ),
        Setting("spans.per_second", number, 100, "The span budget, with 10 s of burst. Under `run`, 5000."),
        *(setting for probe in PROBES.values() for setting in probe.settings),
        *verdicts.SETTINGS,
    )
}

RUN_DEFAULTS = {"spans.level": "all", "spans.per_second": 5000}


def load(
    file: Path | None,
    environment: Mapping[str, str],
    flags: Mapping[str, object],
    defaults: Mapping[str, object],
) -> Settings:
    """`flags` holds None for those not given; `defaults` are the command's own."""
    settings = {key: setting.parse(defaults.get(key, setting.default)) for key, setting in SETTINGS.items()}
    file = file or _path(environment.get(_FILE_VARIABLE, ""))
    given = [
        *(_from_file(file) if file else ()),
        *_from_environment(environment),
        *((key, value, f"--{key}") for key, value in flags.items() if value is not None),
    ]
    for key, value, source in given:
        try:
            settings[key] = SETTINGS[key].parse(value)
        except ValueError as wanted:
            raise LensError(f"{source} cannot be {str(value)[:80]!r}", f"It takes {wanted}") from None
    return settings


def variable(key: str) -> str:
    return _PREFIX + key.upper().replace(".", "_")


def _from_environment(environment: Mapping[str, str]) -> Iterator[tuple[str, object, str]]:
    keys = {variable(key): key for key in SETTINGS}
    for name, value in environment.items():
        if name.startswith(_PREFIX) and value and name != _FILE_VARIABLE and not _NOT_OURS.search(name):
            if name not in keys:
                raise LensError(f"The variable {name} is no setting", _suggestion(name, keys))
            yield keys[name], value, name


def _from_file(file: Path) -> Iterator[tuple[str, object, str]]:
    try:
        with file.open("rb") as stream:
            content = stream.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise LensError(f"{file} is over 1 MiB", "Check that it is the config file")
        entries = list(_flattened(tomllib.loads(content.decode("utf-8-sig"))))
    except OSError as error:
        raise LensError(
            f"The config file {file} cannot be read ({error.strerror})", "Check its path"
        ) from None
    except UnicodeDecodeError:
        raise LensError(f"{file} is not UTF-8 text", "Save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise LensError(
            f"{file} is not valid TOML: {error}",
            'Mend it; text and durations need plain quotes, as in "10ms"',
        ) from None
    for key, value in entries:
        if key not in SETTINGS:
            raise LensError(f"{file}: `{key[:80]}` is no setting", _suggestion(key[:80], SETTINGS))
        yield key, value, f"{file}: `{key}`"


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"The nearest is `{close[0]}`" if close else "Remove it; docs/settings.md lists the settings"

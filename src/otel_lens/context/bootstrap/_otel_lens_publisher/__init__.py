"""The publisher. It runs inside the application, on Python 3.9 or later, with the standard library alone.

Every Python process under `otel-lens run` loads this file, so it imports nothing that is not loaded already.
`opentelemetry-instrument` loads it on older Pythons too, so it keeps to the syntax of 3.6.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def attempt(action: "Callable[..., object]", *args: object) -> None:
    """Run one of the publisher's steps. If it fails, stop publishing, rather than risk a wrong span."""
    try:
        action(*args)
    except Exception as error:
        native = sys.modules.get(f"{__name__}.native")
        if native:
            native.stop()
        if sys.flags.verbose:
            print(f"# otel-lens publishes nothing: {error!r}", file=sys.stderr)


class _Loader:
    """Wraps a module's loader, to call the action that waits for the module once it has run."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = self._loader
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        self._loader.exec_module(module)
        action = _waiting.pop(self._spec.name, None)
        if action:
            attempt(action, module)


class _Finder:
    """An import hook that wraps the loaders of the modules that `when_imported` waits for."""

    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _waiting or name in _finding:
            return None
        _finding.add(name)  # Prevents recursion: other import hooks also ask every finder in turn.
        try:
            for finder in sys.meta_path:
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            _finding.discard(name)


_waiting: "dict[str, Callable[[Any], None]]" = {}
_finding: "set[str]" = set()
_installed = False


def when_imported(name: str, action: "Callable[[Any], None]") -> None:
    """Call `action` with the module once the application has imported it."""
    if sys.modules.get(name) is None:
        _waiting[name] = action
    else:
        __import__(name)  # Waits, if another thread is still running the module.
        action(sys.modules[name])


def _watch_providers(sdk: "ModuleType") -> None:
    from .providers import watch

    watch(sdk)


def install() -> None:
    """Start watching for the import of the OpenTelemetry SDK. Later calls do nothing."""
    global _installed
    if _installed or sys.version_info < (3, 9):
        return
    _installed = True
    sys.meta_path.insert(0, _Finder)
    attempt(when_imported, "opentelemetry.sdk.trace", _watch_providers)

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

def start(
    variable: ContextVar[Any],
    span_key: str,
    span_type: type,
    non_recording_type: type,
    ending: set[Any],
    variable_set: Callable[..., Any],
    variable_reset: Callable[..., Any],
    context_run: Callable[..., Any],
    /,
) -> None:
    """Publish the span in `variable` from now on. The last three are the built-ins to wrap."""

def stop() -> None:
    """Withdraw every thread's span, for good."""

def describe(payload: bytes, service_name: bytes, handover: bytes, /) -> None:
    """Publish or update the process context."""

def refresh() -> None:
    """Publish this process if it is newly forked, and this thread's span."""

def rest(resting: bool, /) -> None:
    """While a thread rests it has no span, except in a context that it enters."""

def starting(span: object, time: int, given_time: int | None, /) -> None: ...
def ending(span: object, time: int, given_time: int | None, /) -> bool:
    """Withdraw the span from every thread. If true, it was added to the set `ending`."""

def follow_loops(set_running_loop: Callable[..., Any], /) -> None: ...
def follow_eager_tasks(task_type: type, task_init: object, /) -> None: ...
def follow_greenlets(settrace: Callable[..., Any], /) -> None: ...

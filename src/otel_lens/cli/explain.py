"""`otel-lens explain`"""

import sys
from collections.abc import Collection
from typing import Any

import click

from otel_lens.cli.common import Command, config_option, lang_option, settings_from
from otel_lens.cli.completers import kinds
from otel_lens.model import LensError


@click.command(cls=Command)
@click.argument("kind", required=False, shell_complete=kinds)
@lang_option
@config_option
def explain(kind: str | None, **options: Any) -> None:
    """Say what a kind of verdict means, its rule, and what to try.

    Without KIND, list the kinds. The limits shown are those in force. Needs no privileges.
    """
    from otel_lens import config
    from otel_lens.lang import translator
    from otel_lens.report import explain as explaining
    from otel_lens.report.explain import terminal

    settings = settings_from(options)
    _ = translator(settings["lang"])
    known = explaining.summaries(_)
    if kind is None:
        terminal.show_kinds(sys.stdout, known, _)
    elif kind in known:
        terminal.show_kind(sys.stdout, kind, explaining.explain(kind, settings, config.SETTINGS, _), _)
    else:
        raise LensError(f"`{kind[:80]}` is no kind of verdict", _nearest(kind[:80].lower(), known))


def _nearest(wrong: str, known: Collection[str]) -> str:
    """Returns the advice for an unknown kind, with the known kinds that resemble it."""
    import difflib

    close = [kind for kind in known if wrong and wrong in kind] or difflib.get_close_matches(
        wrong, known, n=1
    )
    listing = "`otel-lens explain` lists them"
    return f"Try {', '.join(f'`{kind}`' for kind in close)}; {listing}" if close else listing

"""`otel-lens completion`, and the functions that parameters give as `shell_complete`."""

import click
from click.shell_completion import CompletionItem, get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    \b
    bash, in ~/.bashrc:                eval "$(otel-lens completion bash)"
    zsh, in ~/.zshrc after compinit:   eval "$(otel-lens completion zsh)"
    fish, in config.fish:              otel-lens completion fish | source
    """
    completer = get_completion_class(shell)
    assert completer
    script = completer(context.find_root().command, {}, "otel-lens", "_OTEL_LENS_COMPLETE").source()
    # click's script for fish cuts an answer at its first comma, and lists of probes have commas.
    click.echo(script.replace('string split ","', 'string split --max 1 ","'))


def files(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def folders(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="dir")]


def alternatives(_context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """Those of a metavar such as `libbpf|bcc`."""
    return [word for word in str(parameter.metavar).split("|") if word.startswith(typed)]


def kinds(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    from otel_lens.semconv import VERDICT_KINDS

    found = sorted(VERDICT_KINDS.items())
    return [CompletionItem(name, help=kind.doc) for name, kind in found if name.startswith(typed)]


def probes(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    """The last name in a list such as `block,+dn`."""
    from otel_lens.probes import PROBES

    *earlier, last = typed.split(",")
    begun, named = last.removeprefix("+"), {word.removeprefix("+") for word in earlier}
    names = [name for name, probe in PROBES.items() if not probe.always]
    names += ["all", "default"] if begun == last else []
    return [
        typed + name[len(begun) :] for name in sorted(names) if name.startswith(begun) and name not in named
    ]

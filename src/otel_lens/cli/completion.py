"""`otel-lens completion`: prints a shell's completion script."""

import click
from click.shell_completion import get_completion_class

from otel_lens.cli.common import Command


@click.command(cls=Command)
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

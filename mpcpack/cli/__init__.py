"""The `mpcpack` command. Each subcommand imports its machinery only when it runs."""

import pkgutil
from typing import Any

import click

from mpcpack import __version__
from mpcpack.errors import MpcpackError

_COMMANDS = ("run", "party", "keygen", "doctor", "convert", "inspect", "delta", "declassify")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return pkgutil.resolve_name(f"mpcpack.cli.{cmd_name}:command")

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on it
        except (MpcpackError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="mpcpack")
def main() -> None:
    """Run, test and ship secure multi-party computation written with CrypTen."""

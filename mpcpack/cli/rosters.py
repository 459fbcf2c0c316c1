"""The options by which `party` and `doctor` take a roster."""

from collections.abc import Callable

import click

_OPTIONS = [
    click.option("--roster", metavar="FILE", help="Who takes part, for a job over mutual TLS."),
    click.option("--key", metavar="FILE", help="This host's key, from `mpcpack keygen`."),
    click.option(
        "--listen",
        metavar="HOST:PORT",
        help="The local address, where it is not the roster's, as behind NAT.",
    ),
]


def roster_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def check_roster_options(roster: str | None, key: str | None, **dependent: object) -> None:
    if roster is not None and key is None:
        raise click.UsageError("--roster needs --key, this host's own from `mpcpack keygen`.")
    for name, value in {"key": key, **dependent}.items():
        if roster is None and value:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --roster.")

from pathlib import Path

import click

_ROWS = 40


@click.command("inspect")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--all", "show_all", is_flag=True, help=f"List every entry, not the first {_ROWS}.")
def command(file: Path, show_all: bool) -> None:
    """Describe a packed FILE: values, a model, shares, encoded weights or a delta.

    It checks the checksum, unpickles nothing, and prints no weight, share or key.
    """
    from mpcpack.models.storage.inspection import describe_file

    click.echo(describe_file(file, None if show_all else _ROWS))

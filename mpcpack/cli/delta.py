from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click

from mpcpack import weights

_PATH = click.Path(path_type=Path)
_force = click.option("--force", is_flag=True, help="Replace the output if it exists.")


@contextmanager
def _progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True)
    with bar if console.is_terminal else nullcontext():
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@click.group("delta")
def command() -> None:
    """Publish fine-tuned weights as an XOR against their base."""


@command.command()
@click.argument("base", type=_PATH)
@click.argument("tuned", type=_PATH)
@click.option("-o", "--out", type=_PATH, required=True, metavar="DELTA", help="The file to write.")
@click.option("--hidden", is_flag=True, help="Also take names that start with a dot, such as .git.")
@_force
def create(base: Path, tuned: Path, out: Path, hidden: bool, force: bool) -> None:
    """Write the difference between BASE and TUNED, each a file or a folder.

    A delta is not encryption. The report lists the bytes that are readable without BASE.
    """
    with _progress_bar("Creating") as bar:
        report = weights.create_delta(
            base, tuned, out, overwrite=force, hidden=hidden, progress=bar
        )
    click.echo(report)


@command.command()
@click.argument("base", type=_PATH)
@click.argument("delta", type=_PATH)
@click.option(
    "-o", "--out", type=_PATH, required=True, metavar="OUT", help="The file or folder to write."
)
@_force
def apply(base: Path, delta: Path, out: Path, force: bool) -> None:
    """Rebuild the tuned file or folder from BASE and DELTA, byte for byte."""
    with _progress_bar("Applying") as bar:
        weights.apply_delta(base, delta, out, overwrite=force, progress=bar)
    click.echo(f"Wrote {click.format_filename(out)}; its checksums match the tuned original.")

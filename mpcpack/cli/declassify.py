from pathlib import Path
from typing import Any

import click

from mpcpack import weights


@click.command("declassify")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o", "--out", type=click.Path(path_type=Path), required=True, help="The file to write."
)
@click.option(
    "--external-data",
    type=click.Choice(["inline", "one-file", "per-tensor"]),
    help="Where an ONNX model's tensors go. By default, as in MODEL.",
)
@click.option("--seed", type=click.IntRange(min=0), help="Make the result repeatable.")
@click.option("--force", "overwrite", is_flag=True, help="Replace the output if it exists.")
def command(model: Path, out: Path, **options: Any) -> None:
    """Copy an ONNX or packed MODEL with random weights.

    The copy can go into a bug report or a benchmark. Every tensor that was kept is listed with
    the reason. The graph and its names stay readable.
    """
    click.echo(weights.declassify(model, out, **options))

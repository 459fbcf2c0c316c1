from pathlib import Path

import click


@click.command("convert")
@click.argument("model")
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    help="The packed model to write. Without it, MODEL is only checked.",
)
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="SHAPE[:DTYPE]",
    help="One input of a torch model, like 1,3,224,224 or 1,16:int64. Repeat for each.",
)
@click.option(
    "--weights",
    type=click.Path(path_type=Path, exists=True, dir_okay=False),
    help="A state dict to load into a torch model, as .safetensors or from torch.save.",
)
@click.option("--force", is_flag=True, help="Replace the output if it exists.")
def command(
    model: str, out: Path | None, inputs: tuple[str, ...], weights: Path | None, force: bool
) -> None:
    """Convert MODEL for CrypTen, or list all in it that is not supported.

    MODEL is an ONNX file, or FILE.py:NAME or MODULE:NAME for a torch module, or a class or
    function that makes one. Read the output with mpcpack.unpack_model().
    """
    from mpcpack.models.export.sources import find_model
    from mpcpack.models.storage.documents import pack_model, plaintext_model
    from mpcpack.packing.files import atomic_write, refuse_replacing_inputs

    if out is None:
        plaintext_model(*find_model(model, inputs, weights))
        click.echo(f"{model} converts. Add -o FILE to write it as a packed model.")
        return
    sources = [Path(model), Path(model.rpartition(":")[0]), *([weights] if weights else [])]
    refuse_replacing_inputs(out, filter(Path.is_file, sources))
    with atomic_write(out, overwrite=force) as file:
        size = file.write(pack_model(*find_model(model, inputs, weights)))
    click.echo(f"Wrote {click.format_filename(out)} ({size:,} bytes).")

"""Opens an ONNX model and its external data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from mpcpack.errors import ConversionError, PackError
from mpcpack.weights.declassifying.tensor_data import data_file, is_external, read_external


def load(source: Any) -> ModelProto:
    """A model from a path, bytes, an open file or a ModelProto, with its external data."""
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    try:
        if isinstance(source, ModelProto):
            model = source
        elif isinstance(source, str | os.PathLike):
            model = onnx.load(source, format="protobuf", load_external_data=False)
        else:
            if hasattr(source, "seek") and source.seekable():
                source.seek(0)
            model = onnx.load_from_string(
                bytes(source.read() if hasattr(source, "read") else source)
            )
    except DecodeError:
        model = ModelProto()
    if not model.graph.output:
        raise ConversionError(
            f"{path or 'The data'} is not an ONNX model, or is damaged. A packed model is read "
            "with unpack_model(); a torch checkpoint must be loaded into its module first."
        )
    if isinstance(path, str | os.PathLike):
        try:
            with blaming_the_file():
                _embed_external_data(model, Path(path).absolute())
        except (ConversionError, OSError) as error:
            raise ConversionError(f"Cannot read the external data of {path}. {error}") from error
    return model


@contextmanager
def blaming_the_file() -> Iterator[None]:
    """Protobuf lets any field be missing or hold nonsense, and onnx's checker is too strict."""
    try:
        yield
    except (ConversionError, OSError, MemoryError):
        raise
    except PackError as error:
        raise ConversionError(str(error)) from error
    except Exception as error:
        raise ConversionError(
            f"The ONNX model is malformed ({type(error).__name__}: {error!s:.200}). "
            "Fetch or export it again."
        ) from error


def parts_with_nodes(model: ModelProto) -> list[Any]:
    """The graph, the local functions, and every graph inside those."""
    parts = [model.graph, *model.functions]
    for part in parts:
        parts += [entry.g for node in part.node for entry in node.attribute if entry.HasField("g")]
    return parts


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    for part in parts_with_nodes(model):
        yield from part.initializer if isinstance(part, GraphProto) else ()
        yield from (entry.t for node in part.node for entry in node.attribute)


def _embed_external_data(model: ModelProto, path: Path) -> None:
    # A link to anywhere would let a downloaded model take a private file for its weights.
    folder = path.parent.resolve()
    allowed = [folder, path.resolve().parent, *(above / "blobs" for above in folder.parents)]
    for tensor in filter(is_external, _tensors(model)):
        file = data_file(tensor, folder)
        if not any(map(file.resolve().is_relative_to, allowed)):
            raise ConversionError(
                f"{file} is a link that leads away from the model, to {file.resolve()}. "
                "If that file is its data, copy it beside the model."
            )
        tensor.raw_data = read_external(tensor, folder)
        tensor.data_location = TensorProto.DEFAULT

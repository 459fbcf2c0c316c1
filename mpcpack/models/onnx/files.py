"""Opens an ONNX model and its external data."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from mpcpack.errors import ConversionError, blaming
from mpcpack.weights.declassifying.tensor_data import data_file, is_external, read_external


def load(source: Any) -> ModelProto:
    """A model from a path, bytes, an open file or a ModelProto, with its external data."""
    is_path = isinstance(source, str | os.PathLike)
    path = source if is_path else getattr(source, "name", None)
    if hasattr(source, "seek") and source.seekable():
        source.seek(0)
    try:
        if isinstance(source, ModelProto):
            model = source
        elif is_path or hasattr(source, "read"):
            model = onnx.load(source, format="protobuf", load_external_data=False)
        elif isinstance(source, bytes | bytearray | memoryview):
            model = onnx.load_from_string(bytes(source))
        else:
            raise ConversionError(
                f"Cannot convert a {type(source).__name__}. "
                "Pass a torch.nn.Module, ONNX bytes or the path of an ONNX file."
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
            with blaming("The ONNX model", ConversionError):
                _embed_external_data(model, Path(path).absolute())
        except (ConversionError, OSError) as error:
            raise ConversionError(f"Cannot read the external data of {path}. {error}") from error
    return model


def nodes_in(*parts: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """Also those of the graphs inside them."""
    for node in (node for part in parts for node in part.node):
        yield node
        yield from nodes_in(*(entry.g for entry in node.attribute))


def _embed_external_data(model: ModelProto, path: Path) -> None:
    # A link to anywhere would let a downloaded model take a private file for its weights.
    folder = path.parent.resolve()
    allowed = [folder, path.resolve().parent, *(above / "blobs" for above in folder.parents)]
    entries = [e for node in nodes_in(model.graph, *model.functions) for e in node.attribute]
    tensors = [tensor for entry in entries for tensor in (entry.t, *entry.g.initializer)]
    for tensor in filter(is_external, [*model.graph.initializer, *tensors]):
        file = data_file(tensor, folder)
        if not any(map(file.resolve().is_relative_to, allowed)):
            raise ConversionError(
                f"{file} is a link that leads away from the model, to {file.resolve()}. "
                "If that file is its data, copy it beside the model."
            )
        tensor.raw_data = read_external(tensor, folder)
        tensor.data_location = TensorProto.DEFAULT

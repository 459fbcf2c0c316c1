"""Declassifies an ONNX model."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError, EncodeError, Message
from onnx import AttributeProto, ModelProto, SparseTensorProto, TensorProto, helper

from mpcpack.errors import PackError
from mpcpack.packing.files import atomic_output, refuse_replacing_inputs, scratch_folder
from mpcpack.weights.declassifying import tensor_data
from mpcpack.weights.declassifying.flow import Flow, Stored
from mpcpack.weights.declassifying.randomising import is_integer
from mpcpack.weights.declassifying.scrubbing import Scrubber
from mpcpack.weights.declassifying.uses import find_uses

_PROVENANCE = ("training_info", "producer_name", "producer_version", "domain", "model_version")
_ATTRIBUTE_TYPES = {"FLOAT": np.float32, "FLOATS": np.float32, "INT": np.int64, "INTS": np.int64}


def parse_model(data: bytes, name: object) -> ModelProto:
    """Returns the model without its doc strings, metadata and training info."""
    model = ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        model.Clear()
    # Protobuf accepts a file that is cut between two fields; the opsets come after the graph.
    if not (model.ir_version and model.HasField("graph") and model.opset_import):
        raise PackError(f"{name} is neither an ONNX nor a packed model, or it is truncated.")
    model.DiscardUnknownFields()
    for field in _PROVENANCE:
        model.ClearField(field)
    for message in _messages(model):
        for field in ("doc_string", "metadata_props"):
            if field in message.DESCRIPTOR.fields_by_name:
                message.ClearField(field)
    return model


def _messages(message: Message) -> Iterator[Any]:
    """Goes by the schema, so that nothing is missed for being in an unusual place."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is not None:
            inner = getattr(message, field.name)
            if not isinstance(inner, Message):
                for each in inner:
                    yield from _messages(each)
            elif message.HasField(field.name):
                yield from _messages(inner)


def _stored_in(model: ModelProto, flow: Flow) -> list[Stored]:
    """What the flow reached, and then every other tensor, as one with no use."""
    stored, parts = dict(flow.stored), []
    for message in _messages(model):
        if isinstance(message, SparseTensorProto):
            stored.setdefault(id(message), Stored(message.values.name, message))
            parts = [message.values, message.indices]
        elif isinstance(message, TensorProto) and not any(message is part for part in parts):
            stored.setdefault(id(message), Stored(message.name, message))
    return list(stored.values())


def scrub_model(
    model: ModelProto,
    flow: Flow,
    scrubber: Scrubber,
    folder: Path | None,
    writer: tensor_data.TensorWriter,
) -> None:
    def scrub(stored: Stored, values: np.ndarray, sparse: bool = False) -> np.ndarray | None:
        uses = find_uses(stored.values, is_float=not is_integer(values.dtype))
        return scrubber.scrub(stored.name, values, uses, sparse=sparse)

    for stored in _stored_in(model, flow):
        message = stored.message
        if isinstance(message, AttributeProto):
            if message.type == AttributeProto.STRING:
                message.s = scrubber.text(stored.name, message.s)
            elif (new := scrub(stored, _read_attribute(message))) is not None:
                message.CopyFrom(helper.make_attribute(message.name, new.tolist()))
            continue
        if sparse := isinstance(message, SparseTensorProto):
            indices = tensor_data.read_tensor(message.indices, folder)
            scrubber.keep(stored.name, indices, "indices of a sparse tensor")
            writer.write(message.indices, indices, may_move=False)
            message = message.values
        values = tensor_data.read_tensor(message, folder)
        new = scrub(stored, values, sparse)
        if message.data_type != TensorProto.STRING:
            writer.write(message, values if new is None else new, may_move=not sparse)


def _read_attribute(attribute: AttributeProto) -> np.ndarray:
    if dtype := _ATTRIBUTE_TYPES.get(AttributeProto.AttributeType.Name(attribute.type)):
        return np.array(helper.get_attribute_value(attribute), dtype)
    return np.empty(len(attribute.strings) or (), object)


def declassify_onnx(
    path: Path,
    out: Path,
    stream: BinaryIO,
    scrubber: Scrubber,
    layout: tensor_data.Layout | None,
    overwrite: bool,
) -> None:
    """Writes the copy to `stream`, which is to become `out`, and its external data beside that."""
    model = parse_model(path.read_bytes(), path)
    tensors = (each for each in _messages(model) if isinstance(each, TensorProto))
    data_files = {
        tensor_data.data_file(tensor, path.parent)
        for tensor in tensors
        if tensor_data.is_external(tensor)
    }
    refuse_replacing_inputs(out, data_files)
    like_input: tensor_data.Layout = "per-tensor" if len(data_files) > 1 else "one-file"

    with scratch_folder(out) as scratch, ExitStack() as outputs:
        writer = tensor_data.TensorWriter(
            scratch, out.name, layout or like_input, moves_out=bool(layout)
        )
        scrub_model(model, Flow(model), scrubber, path.parent, writer)
        try:
            stream.write(model.SerializeToString())
        except (EncodeError, ValueError) as error:
            raise PackError(
                "The model is too large for one ONNX file. Pass --external-data one-file."
            ) from error
        for name in writer.files:
            refuse_replacing_inputs(out.with_name(name), [path, *data_files])
            output = atomic_output(out.with_name(name), is_folder=False, overwrite=overwrite)
            (scratch / name).rename(outputs.enter_context(output))
        if writer.files and overwrite:
            out.unlink(missing_ok=True)  # an old model must never be found beside new data

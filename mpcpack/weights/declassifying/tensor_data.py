"""Reads and writes the numbers of ONNX tensors, one at a time, inside the model or beside it."""

import math
from pathlib import Path, PurePath
from typing import Literal

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from mpcpack.errors import PackError, blaming

Layout = Literal["inline", "one-file", "per-tensor"]

_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")
# Shape inference cannot see into external data, so small tensors stay in the model.
_SMALLEST_MOVED_OUT = 1024
_ALIGNMENT = 64


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def data_file(tensor: TensorProto, folder: Path) -> Path:
    """Unlike onnx's own loader this follows links, which is how model hubs lay out their files."""
    location = PurePath(_entries(tensor).get("location", ""))
    if location.is_absolute() or ".." in location.parts or "\0" in str(location):
        raise PackError(f"The data of {tensor.name!r} is outside the model's folder: {location}")
    if not (folder / location).is_file():
        raise FileNotFoundError(
            f"The model's external data {folder / location} is missing. Put it beside the model."
        )
    return folder / location


def read_tensor(tensor: TensorProto, folder: Path | None) -> np.ndarray:
    with blaming(f"The tensor {tensor.name!r}"):
        if is_external(tensor):
            data = read_external(tensor, folder)
            # A message of its own, because protobuf frees nothing that was once in the model.
            return numpy_helper.to_array(
                TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
            )
        if tensor.data_type == TensorProto.STRING:
            return np.empty(len(tensor.string_data), object)
        return numpy_helper.to_array(tensor)


def _byte_count(tensor: TensorProto) -> int:
    """Narrow types are packed, so eight elements tell how many bits one takes."""
    eight = np.zeros(8, helper.tensor_dtype_to_np_dtype(tensor.data_type))
    return -(-math.prod(tensor.dims) * len(numpy_helper.from_array(eight).raw_data) // 8)


def read_external(tensor: TensorProto, folder: Path | None) -> bytes:
    if folder is None:
        raise PackError(f"The tensor {tensor.name!r} of a packed model refers to a file.")
    path, entries = data_file(tensor, folder), _entries(tensor)
    size, offset = path.stat().st_size, int(entries.get("offset") or 0)
    length = int(entries.get("length") or 0) or _byte_count(tensor)
    if min(offset, length) < 0 or offset + length > size:
        raise PackError(f"{path} is truncated: {tensor.name!r} lies past its end. Fetch it again.")
    with path.open("rb") as stream:
        stream.seek(offset)
        return stream.read(length)


class TensorWriter:
    """Puts external data into `folder`, in files named after the model file `name`.

    If `moves_out` is false, only the tensors that were external become so.
    """

    def __init__(self, folder: Path, name: str, layout: Layout, *, moves_out: bool = False) -> None:
        self.files: dict[str, None] = {}
        self._folder, self._name, self._layout, self._moves_out = folder, name, layout, moves_out

    def write(self, tensor: TensorProto, values: np.ndarray, *, may_move: bool) -> None:
        data = numpy_helper.from_array(values).raw_data
        goes_out = is_external(tensor)
        if self._moves_out:
            goes_out = may_move and len(data) >= _SMALLEST_MOVED_OUT
        for field in (*_DATA_FIELDS, "external_data", "data_location"):
            tensor.ClearField(field)
        if self._layout == "inline" or not goes_out or not data:
            tensor.raw_data = data
            return
        number = f".{len(self.files)}" if self._layout == "per-tensor" else ""
        location = f"{self._name}{number}.data"
        self.files[location] = None
        with (self._folder / location).open("ab") as stream:
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            entries = {"location": location, "offset": stream.tell(), "length": len(data)}
            stream.write(data)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))

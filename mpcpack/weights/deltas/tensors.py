"""Where the tensors of a safetensors file lie, and conversions between their float types.

The safetensors library gives no byte offsets and cannot stream part of a bfloat16 tensor without
torch, so the header is read here.
"""

import json
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from mpcpack.weights.deltas.trees import File

FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
FLOAT_WIDTHS = {name: np.dtype(kind).itemsize for name, kind in FLOATS.items()}
_LARGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Tensor:
    file: File
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int

    @property
    def width(self) -> int:
        """Bytes per element, or 1 for packed types of less than a byte."""
        return FLOAT_WIDTHS.get(self.dtype) or max(1, self.size // max(1, math.prod(self.shape)))


def list_tensors(file: File) -> list[Tensor]:
    """The non-empty tensors in file order; none unless this is a well-formed safetensors file."""
    if file.size < 10 or file.read(8, 1) != b"{":
        return []
    header_end = 8 + int.from_bytes(file.read(0, 8), "little")
    if header_end > min(file.size, _LARGEST_HEADER):
        return []
    try:
        header = json.loads(file.read(8, header_end - 8))
        header.pop("__metadata__", None)
        tensors = [_tensor(file, name, entry, header_end) for name, entry in header.items()]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    tensors = sorted((tensor for tensor in tensors if tensor.size), key=lambda each: each.start)
    end = header_end
    for tensor in tensors:
        if tensor.start < end:
            return []
        end = tensor.start + tensor.size
    return tensors if end <= file.size else []


def _tensor(file: File, name: str, entry: dict, header_end: int) -> Tensor:
    (start, end), shape, dtype = entry["data_offsets"], tuple(entry["shape"]), str(entry["dtype"])
    if not all(type(number) is int and number >= 0 for number in (start, end - start, *shape)):
        raise ValueError(name)
    if dtype in FLOAT_WIDTHS and math.prod(shape) * FLOAT_WIDTHS[dtype] != end - start:
        raise ValueError(name)
    return Tensor(file, name, dtype, shape, header_end + start, end - start)


def cast(data: bytes, source: str, target: str) -> bytes:
    """Rounds to the nearest even. NaN becomes zero, because its bits vary between processors."""
    with np.errstate(all="ignore"):
        values = np.frombuffer(data, FLOATS[source]).copy()
        values[np.isnan(values)] = 0
        if "BF16" in (source, target):
            values = values.astype(np.float32)
        return values.astype(FLOATS[target]).tobytes()

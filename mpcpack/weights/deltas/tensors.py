"""Where the tensors of a safetensors file lie, and conversions between their float types."""

import json
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from mpcpack.weights.deltas.trees import File

FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
FLOAT_WIDTHS = {name: np.dtype(kind).itemsize for name, kind in FLOATS.items()}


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
        return max(1, self.size // math.prod(self.shape))


def list_tensors(file: File) -> list[Tensor]:
    """The non-empty tensors, which lie end to end; none unless this is a safetensors file."""
    if file.size < 10 or file.read(8, 1) != b"{":
        return []
    try:
        safe_open(file.path, "numpy")  # checks the header, but tells no offsets
        data = 8 + int.from_bytes(file.read(0, 8), "little")
        header = json.loads(file.read(8, data - 8))
        header.pop("__metadata__", None)
        return [
            Tensor(file, name, str(each["dtype"]), tuple(each["shape"]), data + start, end - start)
            for name, each in sorted(header.items(), key=lambda item: item[1]["data_offsets"])
            for start, end in [each["data_offsets"]]
            if start < end
        ]
    except (SafetensorError, TypeError):  # the library also takes a list for an entry
        return []


def cast(data: bytes, source: str, target: str) -> bytes:
    """Rounds to the nearest even. NaN becomes zero, because its bits vary between processors."""
    with np.errstate(all="ignore"):
        values = np.frombuffer(data, FLOATS[source]).copy()
        values[np.isnan(values)] = 0
        if "BF16" in (source, target):
            values = values.astype(np.float32)
        return values.astype(FLOATS[target]).tobytes()

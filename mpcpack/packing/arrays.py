"""NumPy's values in the packed format."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from mpcpack.packing.container import Node, damaged, element_count
from mpcpack.packing.reading import Reader
from mpcpack.packing.writing import Writer

# Bytes that mean the same in any process. NumPy's own grammar also admits pointers.
_TYPE_STRING = re.compile(r"[<>|][biufcSUVMm]\d{1,10}(\[\w{1,16}\])?")


def _dtype_from(description: Any) -> np.dtype:
    def check(part: Any) -> None:
        if type(part) is list:
            for field in part:
                check(field[1])
        elif type(part) is not str or not _TYPE_STRING.fullmatch(part):
            raise damaged("an array's dtype is not plain data")

    check(description)
    dtype = descr_to_dtype(description)
    if dtype.itemsize == 0:
        raise damaged("an array's elements have no size")
    return dtype


def _describe(dtype: np.dtype) -> Any:
    """A description that gives `dtype` back, or None."""
    try:
        description = dtype.descr if dtype.names is not None else dtype.str
        rebuilt = _dtype_from(description)
    except (TypeError, ValueError):
        return None
    return description if rebuilt == dtype and dtype.metadata is None else None


def write(writer: Writer, value: Any) -> Node:
    """The node for one of NumPy's values, or None if it has no native form."""
    if type(value) is np.str_:
        return ["numpy.str", writer.node(str.__str__(value))]
    if type(value) is np.bytes_:
        return ["numpy.bytes", writer.node(bytes(value))]
    if isinstance(value, np.dtype):
        description = _describe(value)
        return description and ["numpy.dtype", writer.node(description)]
    if type(value) not in (np.ndarray, np.memmap) and not isinstance(value, np.generic):
        return None
    description = _describe(value.dtype)
    if description is None:
        return None
    if isinstance(value, np.generic):
        return ["numpy.scalar", writer.node(description), writer.node(value.tobytes())]

    fortran = value.flags.f_contiguous and not value.flags.c_contiguous
    stored = np.asarray(value.T if fortran else value, order="C")
    data = stored.reshape(-1).view(np.uint8).data
    element, shape = stored.dtype.name if stored.dtype.isnative else "", list(stored.shape)
    index = writer.payload(data, element, shape, stored.dtype.alignment)
    return ["numpy.array", writer.node(description), shape, index, fortran]


def _read_dtype(reader: Reader, description: Node) -> np.dtype:
    return _dtype_from(reader.value(description))


def _read_array(
    reader: Reader, description: Node, shape: list[int], index: int, fortran: bool
) -> np.ndarray:
    dtype, data = _read_dtype(reader, description), reader.take(index)
    if len(data) != element_count(shape) * dtype.itemsize:
        raise damaged("an array's shape does not match its size")
    if reader.may_view(data, dtype.alignment):
        array = np.frombuffer(data, dtype).reshape(shape)
    else:
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8).data[:] = data
    return array.T if fortran else array


def _read_scalar(reader: Reader, description: Node, data: Node) -> Any:
    (scalar,) = np.frombuffer(reader.value(data), _read_dtype(reader, description)).copy()
    return scalar


def _exactly(cls: type, value: Any) -> Any:
    if type(value) is not cls:
        raise damaged(f"a NumPy string holds no {cls.__name__}")
    return value


READERS: dict[str, Callable[..., Any]] = {
    "numpy.array": _read_array,
    "numpy.scalar": _read_scalar,
    "numpy.dtype": _read_dtype,
    "numpy.str": lambda reader, node: np.str_(_exactly(str, reader.value(node))),
    "numpy.bytes": lambda reader, node: np.bytes_(_exactly(bytes, reader.value(node))),
}

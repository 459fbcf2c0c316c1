"""Digests of public values, which are the same on every host and however a value is spelt."""

import struct
from collections.abc import Iterable
from functools import lru_cache
from itertools import dropwhile, zip_longest
from typing import Any

import numpy as np
import torch
from crypten.cuda import CUDALongTensor
from xxhash import xxh64_intdigest

from mpcpack.wire.tensors import on_cpu, to_bytes

MASK = (1 << 64) - 1
_WORDS = struct.Struct("<QQ")
_TENSORS = (torch.Tensor, CUDALongTensor)
# Left out: as an index, bool and uint8 are masks, and half precision rounds as it is encoded.
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_NUMBERS = (*_INTEGERS, torch.float32, torch.float64)


def mix(first: int, second: int) -> int:
    return xxh64_intdigest(_WORDS.pack(first & MASK, second & MASK))


@lru_cache(maxsize=4096)
def text_digest(text: str) -> int:
    return xxh64_intdigest(text.encode())


def digest(value: Any) -> int:
    """Equal for equal numbers of any type; 0 for the number 0."""
    if isinstance(value, int | float | np.number):
        whole = isinstance(value, int | np.integer) or float(value).is_integer()
        return text_digest(repr(int(value) if whole else float(value))) if value else 0
    if isinstance(value, np.ndarray):
        return _array_digest(value)
    if isinstance(value, _TENSORS):
        tensor = on_cpu(value)
        if tensor.dtype in _NUMBERS:
            return _array_digest(tensor.resolve_neg().numpy())
        kind = text_digest(str(tensor.dtype)) + hash(tensor.shape)
        tensor = tensor + 0.0 if tensor.is_floating_point() else tensor
        return mix(xxh64_intdigest(to_bytes(tensor).data), kind)
    if isinstance(value, slice | range):
        value = (value.start, value.stop, value.step)
    if isinstance(value, tuple | list):
        result = len(value)
        for item in value:
            result = mix(result, digest(item))
        return result
    return text_digest(value if isinstance(value, str) else type(value).__name__)


def _array_digest(array: np.ndarray) -> int:
    if array.dtype.kind in "if":
        if array.ndim == 0:
            return digest(array.item())
        if array.dtype != np.float32:  # the usual dtype needs no copy, so the others convert to it
            with np.errstate(all="ignore"):
                narrow = array.astype(np.float32)
                if (narrow.astype(array.dtype) == array).all():
                    array = narrow
                elif array.dtype.kind == "i":
                    array = array.astype(np.int64, copy=False)
        if array.dtype.kind == "f":
            array = array + 0.0  # turns -0.0 into 0.0
    return mix(xxh64_intdigest(array.ravel().data), hash(array.shape))


def operand_digest(op: str, value: Any) -> int:
    """Tells equal operands apart only where CrypTen computes differently with them."""
    result = digest(value)
    if op == "mul" and not isinstance(value, int):
        # It truncates after anything but a Python int, or a tensor of integers in place.
        return result ^ (2 if getattr(value, "dtype", None) in _INTEGERS else 1)
    if op in ("div", "truediv") and getattr(value, "dtype", None) is torch.float64:
        return result ^ bool(value.frac().any())  # the reciprocal is rounded in the dtype
    return result


@lru_cache(maxsize=4096)
def broadcast_factors(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """What broadcasting each shape against the others multiplies its fingerprint by.

    A factor is a quotient of two shapes' odd digests, so broadcasting in two steps equals
    broadcasting in one, and a sum may still be taken in any order.
    """

    def odd_digest(shape: Iterable[int]) -> int:
        return digest(list(dropwhile(lambda size: size == 1, shape))) | 1

    # Shapes that do not fit are left for torch to report.
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    whole = odd_digest(reversed([max(sizes) for sizes in columns]))
    return tuple(whole * pow(odd_digest(shape), -1, MASK + 1) & MASK for shape in shapes)


def plain_dims(dims: Any, count: int) -> Any:
    """Dimensions as counted from the front."""
    if isinstance(dims, tuple | list):
        return [plain_dims(dim, count) for dim in dims]
    return dims + count if isinstance(dims, int) and dims < 0 else dims


def plain_index(index: Any, shape: torch.Size) -> Any:
    """One spelling for `x[3]` and `x[-1]`, `x[:2]` and `x[0:2, ...]`, a list and a tensor."""
    items = [_as_positions(item) for item in (index if isinstance(index, tuple) else (index,))]
    widths = list(map(_width, items))
    spare = len(shape) - sum(widths)
    if spare < 0:
        return index  # torch has the better error
    plain: list[Any] = []
    dim = 0
    for item, width in zip(items, widths, strict=True):
        if item is Ellipsis:
            # One that stands for nothing still separates the arrays around it.
            plain += [range(size) for size in shape[dim : dim + spare]] or [item]
            dim, spare = dim + spare, 0
            continue
        if isinstance(item, slice):
            item = range(*item.indices(shape[dim]))
        elif type(item) is int or (isinstance(item, np.ndarray) and item.dtype.kind == "i"):
            item = item + shape[dim] * (item < 0)
        plain.append("yes" if item is True else "no" if item is False else item)
        dim += width
    if plain and plain[-1] is Ellipsis:
        plain.pop()
    return [*plain, *map(range, shape[dim:])]


def _as_positions(item: Any) -> Any:
    if isinstance(item, np.integer):
        return int(item)
    if isinstance(item, torch.Tensor):
        item = on_cpu(item).numpy() if item.dtype in (*_INTEGERS, torch.bool) else item
    elif isinstance(item, list | range) and all(isinstance(one, int) for one in item):
        item = np.array(item)
    if isinstance(item, np.ndarray) and item.dtype.kind == "i":
        return item.astype(np.int64, copy=False)
    return item


def _width(item: Any) -> int:
    """How many dimensions an item of an index uses up."""
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    is_mask = isinstance(item, np.ndarray | torch.Tensor) and item.itemsize == 1
    return item.ndim if is_mask else 1

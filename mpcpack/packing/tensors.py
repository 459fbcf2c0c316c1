"""torch's values in the packed format."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from mpcpack.errors import PackError
from mpcpack.packing import memory
from mpcpack.packing.container import MAX_DIMENSIONS, Node, damaged, element_count
from mpcpack.packing.reading import Reader
from mpcpack.packing.writing import Writer


def _name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


_ALL_DTYPES = {_name(value): value for value in vars(torch).values() if type(value) is torch.dtype}
# How many values of each quantized type share one element of its storage.
_QUANTIZED = {"qint8": 1, "quint8": 1, "qint32": 1, "quint4x2": 2, "quint2x4": 4}
DTYPES = {name: dtype for name, dtype in _ALL_DTYPES.items() if name not in _QUANTIZED}
_SPARSE_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
_RETURN_TYPES = {cls.__name__: cls for cls in torch.return_types.all_return_types}
# torch calls some tensors beta or deprecated; whoever made the first one has heard.
_quietly = partial(warnings.catch_warnings, action="ignore")


def bytes_of(contiguous: torch.Tensor, size: int) -> memoryview:
    if size == 0:
        return memoryview(bytearray())
    start = int(contiguous.storage_offset()) * contiguous.element_size()
    if not contiguous.data_ptr() or start + size > contiguous.untyped_storage().nbytes():
        raise PackError("Cannot pack a tensor whose storage has been freed or was never allocated.")
    # Tensor.numpy() would forbid resizing the tensor ever after.
    data = contiguous.data_ptr(), False
    layout = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(owner=contiguous, __array_interface__=layout)).data


def _stored_bytes(dtype: str, shape: object) -> int:
    if dtype not in _ALL_DTYPES:
        raise PackError(f"torch {torch.__version__} has no dtype {dtype[:40]!r}. Upgrade torch.")
    return -(-element_count(shape) // _QUANTIZED.get(dtype, 1)) * _ALL_DTYPES[dtype].itemsize


def is_more_than_data(value: Any) -> bool:
    """Whether this is a tensor with attributes, or one that an optimizer may hold too."""
    if type(value) is torch.Tensor:
        return bool(vars(value)) or (value.requires_grad and value.is_leaf)
    return type(value) is torch.nn.Parameter


def write(writer: Writer, value: Any) -> Node:
    """The node for one of torch's values, or None if it has no native form."""
    cls = type(value)
    if cls is torch.Tensor or cls is torch.nn.Parameter:
        return _write_tensor(writer, value)
    if cls is torch.Size and len(value) <= MAX_DIMENSIONS:
        return ["torch.size", *value]
    if cls is torch.dtype:
        return ["torch.dtype", _name(value)]
    if cls is torch.device:
        return ["torch.device", str(value)]
    if _RETURN_TYPES.get(cls.__name__) is cls:
        return ["torch.result", cls.__name__, *writer.nodes(value)]
    return None


def _write_tensor(writer: Writer, tensor: torch.Tensor) -> Node:
    layout = _name(tensor.layout)
    if tensor.is_meta or tensor.is_nested or (layout != "strided" and layout not in _SPARSE_PARTS):
        return None
    if tensor.dim() > MAX_DIMENSIONS:
        raise PackError(f"Cannot pack a tensor with more than {MAX_DIMENSIONS} dimensions.")
    plain = tensor.detach().cpu()
    if plain.is_quantized:
        node = _write_quantized(writer, plain)
    elif layout == "strided":
        node = ["torch.tensor", *_write_dense(writer, plain)]
    else:
        parts = [_write_dense(writer, getattr(plain, part)()) for part in _SPARSE_PARTS[layout]]
        coalesced = plain.is_sparse and plain.is_coalesced()
        node = ["torch.sparse", layout, list(plain.shape), coalesced, *parts]
    if isinstance(tensor, torch.nn.Parameter):
        return ["torch.parameter", node, tensor.requires_grad]
    return ["torch.requires_grad", node] if tensor.requires_grad else node


def _write_dense(writer: Writer, tensor: torch.Tensor) -> list[Node]:
    dtype, shape = _name(tensor.dtype), list(tensor.shape)
    tensor = tensor.clone() if tensor._is_zerotensor() else tensor
    tensor = tensor.contiguous()
    if not tensor.is_quantized:
        tensor = tensor.resolve_conj().resolve_neg()
    data = bytes_of(tensor, _stored_bytes(dtype, shape))
    return [dtype, shape, writer.payload(data, dtype, shape, tensor.element_size())]


def _write_quantized(writer: Writer, tensor: torch.Tensor) -> Node:
    if tensor.qscheme() == torch.per_tensor_affine:
        scheme = [None, writer.node(tensor.q_scale()), tensor.q_zero_point()]
    else:
        scheme = [
            tensor.q_per_channel_axis(),
            _write_dense(writer, tensor.q_per_channel_scales()),
            _write_dense(writer, tensor.q_per_channel_zero_points()),
        ]
    return ["torch.quantized", *_write_dense(writer, tensor), *scheme]


def _take(reader: Reader, dtype: str, shape: list[int], index: int) -> memoryview:
    data = reader.take(index)
    if len(data) != _stored_bytes(dtype, shape):
        raise damaged("a tensor's shape does not match its size")
    return data


def _read_dense(reader: Reader, dtype: str, shape: list[int], index: int) -> torch.Tensor:
    data = _take(reader, dtype, shape, index)
    if reader.may_view(data, DTYPES[dtype].itemsize):
        # Through NumPy, because torch.frombuffer would let the owner close or resize the buffer.
        flat = torch.from_numpy(np.frombuffer(data, np.uint8))
        return flat.view(DTYPES[dtype]).view(shape).detach()
    with _quietly() if dtype.endswith("complex32") else nullcontext():
        return _filled(torch.empty(shape, dtype=DTYPES[dtype], device="cpu"), data)


def _filled(tensor: torch.Tensor, data: memoryview) -> torch.Tensor:
    memory.fill(bytes_of(tensor, len(data)), [data])
    return tensor


def _read_quantized(
    reader: Reader, dtype: str, shape: list[int], index: int, axis: Any, scale: Node, zero: Node
) -> torch.Tensor:
    data = _take(reader, dtype, shape, index)
    if dtype not in _QUANTIZED:
        raise damaged("a plain tensor has a scale")
    options: dict[str, Any] = {"dtype": _ALL_DTYPES[dtype], "device": "cpu"}
    with _quietly():
        if axis is None:
            scale = reader.value(scale)
            empty = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero, **options)
        else:
            scales, zeros = _read_dense(reader, *scale), _read_dense(reader, *zero)
            if axis < 0 or not scales.shape == zeros.shape == (shape[axis],):
                raise damaged("a quantized tensor's scales do not match its channels")
            empty = torch._empty_per_channel_affine_quantized(
                shape, scales=scales, zero_points=zeros, axis=axis, **options
            )
    return _filled(empty, data)


def _read_sparse(
    reader: Reader, layout: str, shape: list[int], coalesced: bool, *nodes: Node
) -> torch.Tensor:
    element_count(shape)
    if len(nodes) != len(_SPARSE_PARTS[layout]):
        raise damaged("a sparse tensor lacks a part")
    parts: Any = [_read_dense(reader, *node) for node in nodes]
    # Unchecked indices would make later operations read and write out of bounds.
    options: dict[str, Any] = {"size": shape, "check_invariants": True, "device": "cpu"}
    with _quietly():
        if layout == "sparse_coo":
            return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
        # torch's check wants each row sorted, which its own sparse products are not.
        starts, indices, values = parts
        options["layout"] = getattr(torch, layout)
        torch.sparse_compressed_tensor(starts, _sort_rows(starts, indices), values, **options)
        options["check_invariants"] = False
        return torch.sparse_compressed_tensor(*parts, **options)


def _sort_rows(starts: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    if indices.numel() == 0:
        return indices
    by_index, positions = indices.sort()
    rows = torch.searchsorted(starts, positions.to(starts.dtype), right=True)
    return by_index.gather(-1, rows.argsort(stable=True))


def _read_size(reader: Reader, *sizes: int) -> torch.Size:
    if len(sizes) > MAX_DIMENSIONS:
        raise damaged(f"a size has more than {MAX_DIMENSIONS} dimensions")
    return torch.Size(sizes)


def _read_result(reader: Reader, name: str, *nodes: Node) -> Any:
    items = reader.values(list(nodes))
    if not all(item is None or isinstance(item, torch.Tensor) for item in items):
        raise damaged("the result of a torch function holds something other than tensors")
    return _RETURN_TYPES[name](items)


READERS: dict[str, Callable[..., Any]] = {
    "torch.tensor": _read_dense,
    "torch.quantized": _read_quantized,
    "torch.sparse": _read_sparse,
    "torch.requires_grad": lambda reader, node: torch.Tensor.requires_grad_(reader.value(node)),
    "torch.parameter": lambda reader, node, grad: torch.nn.Parameter(reader.value(node), grad),
    "torch.size": _read_size,
    "torch.dtype": lambda reader, name: _ALL_DTYPES[name],
    "torch.device": lambda reader, name: torch.device(str(name)),
    "torch.result": _read_result,
}

"""Operators that make, measure or reshape tensors. Shapes are public even for secrets."""

import math
from typing import Literal

import torch
from torch import Tensor

from mpcpack.models.operators.integers import DTYPES, TypeCode
from mpcpack.models.operators.registry import Context, Flag, Ints, operator
from mpcpack.secret import layout
from mpcpack.secret.values import Value, is_secret


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@operator("Size")
def size_of(x: Value) -> Tensor:
    return torch.tensor(math.prod(x.shape))


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    fill = torch.zeros(()) if value is None else value.reshape(())
    return fill.expand(shape.tolist()).clone()


@operator("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    """`stash_type` widens half floats, which are always widened here."""
    span, stride = limit.item() - start.item(), delta.item()
    count = max(math.ceil(span / stride) if start.is_floating_point() else -(-span // stride), 0)
    return (start.reshape(()) + torch.arange(count) * delta.reshape(())).to(start.dtype)


@operator("EyeLike")
def eye_like(x: Value, *, dtype: TypeCode | None = None, k: int = 0) -> Tensor:
    own = torch.float32 if is_secret(x) else x.dtype
    diagonal = torch.arange(x.shape[1]) - torch.arange(x.shape[0])[:, None] == k
    return diagonal.to(DTYPES[dtype] if dtype else own)


@operator("Reshape")
def reshape(x: Value, shape: Tensor, *, allowzero: Flag = 0) -> Value:
    sizes = shape.tolist()
    if not allowzero:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return layout.reshape(x, sizes)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return layout.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Value, axes: Tensor | None = None) -> Value:
    if axes is None:
        return layout.reshape(x, [size for size in x.shape if size != 1])
    # Torch's exporter also names axes of other sizes, which torch leaves alone.
    gone = {axis % x.dim() for axis in axes.reshape(-1).tolist() if x.shape[axis] == 1}
    return layout.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: Tensor) -> Value:
    shape = list(x.shape)
    for axis in sorted((axes.reshape(-1) % (x.dim() + axes.numel())).tolist()):
        shape.insert(axis, 1)
    return layout.reshape(x, shape)


@operator("Transpose")
def transpose(x: Value, *, perm: Ints = None) -> Value:
    return layout.permute(x, range(x.dim())[::-1] if perm is None else perm)


@operator("Expand")
def expand(x: Value, shape: Tensor) -> Value:
    return layout.broadcast(x, shape.tolist())


@operator("Tile")
def tile(x: Value, repeats: Tensor) -> Value:
    return layout.rearrange(x, lambda elements: elements.repeat(repeats.tolist()))


@operator("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return layout.concat(parts, axis)


def _pieces(x: Value, axis: int, lengths: int | list[int]) -> list[Value]:
    return [layout.take(x, axis, index) for index in torch.arange(x.shape[axis]).split(lengths)]


@operator("Split", outputs=None)
def split(
    x: Value,
    lengths: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    context: Context,
) -> tuple[Value, ...]:
    if lengths is not None:
        return tuple(_pieces(x, axis, lengths.tolist()))
    size, count = x.shape[axis], num_outputs or context.outputs
    each = math.ceil(size / count)
    return tuple(_pieces(x, axis, [max(0, min(each, size - each * i)) for i in range(count)]))


@operator("SplitToSequence")
def split_to_sequence(
    x: Value, lengths: Tensor | None = None, *, axis: int = 0, keepdims: Flag = 1
) -> list[Value]:
    if lengths is None and not keepdims:
        return layout.unbind(x, axis)
    return _pieces(x, axis, 1 if lengths is None else lengths.tolist())


@operator("SequenceConstruct")
def sequence_construct(*items: Value) -> list[Value]:
    return list(items)


@operator("SequenceAt")
def sequence_at(sequence: list[Value], position: Tensor) -> Value:
    return sequence[int(position)]


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Value], *, axis: int, new_axis: Flag = 0) -> Value:
    return layout.stack(sequence, axis) if new_axis else layout.concat(sequence, axis)


@operator("Pad")
def pad(
    x: Value,
    pads: Tensor,
    fill: Value = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    padded = range(x.dim()) if axes is None else axes.tolist()
    for axis, before, after in zip(padded, *pads.reshape(2, -1).tolist(), strict=True):
        if before == after == 0:
            continue
        first, size = max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0)
        index = torch.arange(-max(before, 0), size + max(after, 0))
        if mode == "edge":
            index = index.clamp(0, size - 1)
        elif mode == "wrap":
            index = index % size
        elif mode == "reflect":
            index = size - 1 - (index % max(2 * size - 2, 1) - size + 1).abs()
        index = torch.where((index >= 0) & (index < size), index + first, -1)
        x = layout.take_or_fill(x, axis, index, 0 if fill is None else fill)
    return x


@operator("Trilu")
def triangle(x: Value, k: Tensor | None = None, *, upper: Flag = 1) -> Value:
    return (torch.triu if upper else torch.tril)(x, 0 if k is None else int(k))


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = x.shape
    block, depth = (blocksize, blocksize), channels // blocksize**2
    if mode == "DCR":
        x = layout.permute(x.reshape(batch, *block, depth, height, width), (0, 3, 4, 1, 5, 2))
    else:
        x = layout.permute(x.reshape(batch, depth, *block, height, width), (0, 1, 4, 2, 5, 3))
    return x.reshape(batch, depth, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels = x.shape[:2]
    height, width = (size // blocksize for size in x.shape[2:])
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return layout.permute(blocks, order).reshape(batch, channels * blocksize**2, height, width)

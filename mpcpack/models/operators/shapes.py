"""Operators that make, measure or reshape tensors. Shapes are public even for secrets."""

import math
from typing import Literal

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.models.operators.integers import DTYPES, TypeCode
from mpcpack.models.operators.registry import Context, operator, operators
from mpcpack.secret import layout
from mpcpack.secret.values import Value, is_secret

operators(
    Flatten=lambda x, *, axis=1: layout.reshape(
        x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    ),
    SequenceConstruct=lambda *items: list(items),
    Shape=lambda x, *, start=0, end=2**63: torch.tensor(x.shape[start:end], dtype=torch.int64),
    Size=lambda x: torch.tensor(math.prod(x.shape)),
)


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
def reshape(x: Value, shape: Tensor, *, allowzero: bool = False) -> Value:
    sizes = shape.tolist()
    if not allowzero:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return layout.reshape(x, sizes)


@operator("Squeeze")
def squeeze(x: Value, axes: Tensor | None = None) -> Value:
    """As torch does, it leaves a named axis of another size alone, which its exporter relies on."""
    named = list(range(x.dim())) if axes is None else axes.reshape(-1).tolist()
    return layout.reshape(x, torch.empty(()).expand(x.shape).squeeze(named).shape)


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: Tensor) -> Value:
    shape = list(x.shape)
    for axis in sorted((axes.reshape(-1) % (x.dim() + axes.numel())).tolist()):
        shape.insert(axis, 1)
    return layout.reshape(x, shape)


@operator("Transpose")
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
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
    x: Value, lengths: Tensor | None = None, *, axis: int = 0, keepdims: bool = True
) -> list[Value]:
    if lengths is None and not keepdims:
        return layout.unbind(x, axis)
    return _pieces(x, axis, 1 if lengths is None else lengths.tolist())


@operator("SequenceAt")
def sequence_at(sequence: list[Value], position: Tensor) -> Value:
    return sequence[int(position)]


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Value], *, axis: int, new_axis: bool = False) -> Value:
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
        if before or after:  # the places count from one, so that numpy's zeros stand for the fill
            kept = numpy.arange(max(-before, 0), x.shape[axis] + min(after, 0)) + 1
            index = torch.from_numpy(numpy.pad(kept, (max(before, 0), max(after, 0)), mode)) - 1
            index = index[: x.shape[axis] + before + after]  # a cut may reach into the other pad
            x = layout.take_or_fill(x, axis, index, 0 if fill is None else fill)
    return x


@operator("Trilu")
def triangle(x: Value, k: Tensor | None = None, *, upper: bool = True) -> Value:
    return (torch.triu if upper else torch.tril)(x, 0 if k is None else int(k))


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    by_channel = functional.channel_shuffle(x, blocksize**2) if mode == "DCR" else x
    return functional.pixel_shuffle(by_channel, blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    by_channel = functional.pixel_unshuffle(x, blocksize)
    return functional.channel_shuffle(by_channel, x.shape[1]) if mode == "DCR" else by_channel

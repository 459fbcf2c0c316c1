"""Pools in any number of dimensions."""

import math

import torch
from torch import Tensor

from mpcpack.engine.functions import layout, powers
from mpcpack.engine.functions.arithmetic import mean
from mpcpack.engine.functions.comparisons import absolute, label_of_largest, largest
from mpcpack.engine.functions.values import Value
from mpcpack.models.operators.registry import Context, Flag, Ints, operator
from mpcpack.models.operators.windows import OVERHANG, PADDING, AutoPad, Windows


def _planes(x: Value) -> Value:
    return layout.reshape(x, (*x.shape[:2], math.prod(x.shape[2:])))


def _window_sums(x: Value, axis: int, index: Tensor) -> Value:
    taps = layout.take_or_fill(x, axis, index)
    last = axis + index.dim() - 1
    return layout.reshape(layout.total(taps, [last]), (*taps.shape[:last], *taps.shape[last + 1 :]))


def _without_padding(index: Tensor) -> Tensor:
    """Repeating a real element leaves a maximum alone, and needs no minus infinity."""
    first = index.gather(-1, (index >= 0).byte().argmax(-1, keepdim=True)).clamp(min=0)
    return torch.where(index >= 0, index, first)


@operator("MaxPool", outputs=2)
def max_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: Flag = 0,
    strides: Ints = None,
    context: Context,
) -> tuple[Value, ...]:
    shape = x.shape[2:]
    windows = Windows(shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    index = _without_padding(windows.index())
    taps = layout.take(_planes(x), 2, index)
    if context.outputs == 1:
        return (largest(taps),)
    if storage_order:
        index = layout.positions(shape[::-1]).permute(*range(len(shape))[::-1]).reshape(-1)[index]
    starts = layout.positions((*x.shape[:2], *[1] * index.dim())) * math.prod(shape)
    return largest(taps), label_of_largest(taps, starts + index)


@operator("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    windows = Windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    index = windows.index()
    counted = OVERHANG + 1 if count_include_pad else 0
    if count_include_pad and max(windows.dilations) > 1:
        counted = OVERHANG  # torch has no dilated average; ONNX's own cases count the overhang
    counts = (index >= counted).sum(-1)
    return powers.divide(_window_sums(_planes(x), 2, index), counts.clamp(min=1))


@operator("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    windows = Windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    raised = powers.power(absolute(x) if p % 2 else x, torch.tensor(p))
    return powers.power(_window_sums(_planes(raised), 2, windows.index()), torch.tensor(1 / p))


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return mean(x, range(2, x.dim()))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return largest(layout.gather_axes(x, range(2, x.dim())))


def _adaptive_index(size: int, count: int) -> Tensor:
    starts = torch.arange(count) * size // count
    ends = -(-torch.arange(1, count + 1) * size // count)
    index = starts[:, None] + torch.arange(int((ends - starts).max()))
    return index.masked_fill(index >= ends[:, None], PADDING)


# ONNX has no adaptive pools, so torch's TorchScript exporter passes on its own.
def adaptive_average_pool(x: Value, sizes: Tensor) -> Value:
    for axis, count in enumerate(sizes.tolist(), start=x.dim() - len(sizes)):
        index = _adaptive_index(x.shape[axis], count)
        counts = (index >= 0).sum(-1).reshape(-1, *[1] * (x.dim() - axis - 1))
        x = powers.divide(_window_sums(x, axis, index), counts)
    return x


def adaptive_max_pool(x: Value, sizes: Tensor) -> Value:
    for axis, count in reversed(list(enumerate(sizes.tolist(), start=x.dim() - len(sizes)))):
        taps = layout.take(x, axis, _without_padding(_adaptive_index(x.shape[axis], count)))
        x = largest(layout.move_axis(taps, axis + 1, -1))
    return x


for _rank in (1, 2, 3):
    operator(f"aten::adaptive_avg_pool{_rank}d")(adaptive_average_pool)
    operator(f"aten::adaptive_max_pool{_rank}d")(adaptive_max_pool)

"""Pools in any number of dimensions."""

import math

import torch
from torch import Tensor

from mpcpack.models.operators.registry import Context, Flag, Ints, operator
from mpcpack.secret import layout, powers
from mpcpack.secret.arithmetic import mean
from mpcpack.secret.comparisons import absolute, label_of_largest, largest
from mpcpack.secret.values import Value
from mpcpack.secret.windows import (
    OVERHANG,
    AutoPad,
    Windows,
    adaptive_index,
    planes,
    window_sums,
    without_padding,
)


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
    index = without_padding(windows.index())
    taps = layout.take(planes(x), 2, index)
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
    return powers.divide(window_sums(planes(x), 2, index), counts.clamp(min=1))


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
    return powers.power(window_sums(planes(raised), 2, windows.index()), torch.tensor(1 / p))


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return mean(x, range(2, x.dim()))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return largest(layout.gather_axes(x, range(2, x.dim())))


# ONNX has no adaptive pools, so torch's TorchScript exporter passes on its own.
def adaptive_average_pool(x: Value, sizes: Tensor) -> Value:
    for axis, count in enumerate(sizes.tolist(), start=x.dim() - len(sizes)):
        index = adaptive_index(x.shape[axis], count)
        counts = (index >= 0).sum(-1).reshape(-1, *[1] * (x.dim() - axis - 1))
        x = powers.divide(window_sums(x, axis, index), counts)
    return x


def adaptive_max_pool(x: Value, sizes: Tensor) -> Value:
    for axis, count in reversed(list(enumerate(sizes.tolist(), start=x.dim() - len(sizes)))):
        taps = layout.take(x, axis, without_padding(adaptive_index(x.shape[axis], count)))
        x = largest(layout.move_axis(taps, axis + 1, -1))
    return x


for _rank in (1, 2, 3):
    operator(f"aten::adaptive_avg_pool{_rank}d")(adaptive_average_pool)
    operator(f"aten::adaptive_max_pool{_rank}d")(adaptive_max_pool)

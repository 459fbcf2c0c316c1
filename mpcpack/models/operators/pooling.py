"""Pools in any number of dimensions."""

import math
from functools import partial
from typing import Unpack

import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.models.operators.linear import Sliding
from mpcpack.models.operators.registry import Context, operator
from mpcpack.secret import layout, powers
from mpcpack.secret.comparisons import label_of_largest, largest
from mpcpack.secret.values import Value
from mpcpack.secret.windows import OVERHANG, Windows, planes, window_sums, without_padding

operator("GlobalAveragePool")(lambda x: torch.mean(x, tuple(range(2, x.dim())), True))
operator("GlobalMaxPool")(lambda x: largest(layout.gather_axes(x, range(2, x.dim()))))


class Pooling(Sliding, total=False):
    ceil_mode: bool


@operator("MaxPool", outputs=2)
def max_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    storage_order: bool = False,
    context: Context,
    **pooling: Unpack[Pooling],
) -> tuple[Value, ...]:
    shape = x.shape[2:]
    index = without_padding(Windows(shape, kernel_shape, **pooling).index())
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
    count_include_pad: bool = False,
    **pooling: Unpack[Pooling],
) -> Value:
    windows = Windows(x.shape[2:], kernel_shape, **pooling)
    index = windows.index()
    counted = OVERHANG + 1 if count_include_pad else 0
    if count_include_pad and max(windows.dilations) > 1:
        counted = OVERHANG  # torch has no dilated average; ONNX's own cases count the overhang
    return powers.divide(window_sums(planes(x), 2, index), (index >= counted).sum(-1).clamp(min=1))


@operator("LpPool")
def lp_pool(x: Value, *, kernel_shape: list[int], p: int = 2, **pooling: Unpack[Pooling]) -> Value:
    index = Windows(x.shape[2:], kernel_shape, **pooling).index()
    return torch.linalg.vector_norm(layout.take_or_fill(planes(x), 2, index), p, -1)


def _adaptive(name: str, x: Value, sizes: Tensor) -> Value:
    return getattr(functional, name)(x, sizes.tolist())


# ONNX has no adaptive pools, so torch's TorchScript exporter passes on its own.
for _name in (f"adaptive_{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)):
    operator(f"aten::{_name}")(partial(_adaptive, _name))

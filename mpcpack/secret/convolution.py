"""Convolutions in any number of dimensions."""

import math

import torch

from mpcpack.secret import layout
from mpcpack.secret.arithmetic import BILINEAR, add, factors, matmul, transposed
from mpcpack.secret.layout import reshape
from mpcpack.secret.values import Value, differentiable, is_secret
from mpcpack.secret.windows import Windows


def with_bias(y: Value, bias: Value) -> Value:
    return y if bias is None else add(y, reshape(bias, (-1, *[1] * (y.dim() - 2))))


def _patches(x: Value, index: torch.Tensor, group: int) -> Value:
    """One matrix per group, with a column for each sample and window."""
    batch, channels = x.shape[:2]
    taps = index.reshape(-1, index.shape[-1])
    windows = layout.take_or_fill(reshape(x, (batch, channels, -1)), 2, taps)
    return reshape(layout.permute(windows, (1, 3, 0, 2)), (group, -1, batch * len(taps)))


def _by_group(y: Value, group: int) -> Value:
    return reshape(layout.move_axis(y, 1, 0), (group, y.shape[1] // group, -1))


def _sliding(x: Value, weight: Value, windows: Windows, group: int) -> Value:
    """A convolution as one product, which opens x once and not once per window."""
    padding = []
    for axis, (before, after) in enumerate(windows.pads, start=2):
        padding.append(before if before == after >= 0 else 0)
        if padding[-1] != before or before != after:
            index = torch.arange(-before, x.shape[axis] + after)
            x = layout.take_or_fill(x, axis, index.masked_fill(index >= x.shape[axis], -1))
    op = f"conv{len(padding)}d"
    options = {"stride": windows.strides, "padding": padding, "dilation": windows.dilations}
    if is_secret(x):
        return BILINEAR[op](x, weight, options | {"groups": group})
    return getattr(torch, op)(x, weight, **options, groups=group)


def convolve(x: Value, weight: Value, windows: Windows, group: int) -> Value:
    x, weight = factors(x, weight)
    batch, channels = x.shape[:2]
    if channels != weight.shape[1] * group:
        raise ValueError(f"the weight takes {weight.shape[1] * group} channels, not {channels}")
    if x.dim() > (4 if is_secret(x) else 5):
        index = windows.index()
        y = matmul(reshape(weight, (group, len(weight) // group, -1)), _patches(x, index, group))
        return layout.move_axis(reshape(y, (len(weight), batch, *index.shape[:-1])), 0, 1)
    if not is_secret(x):
        return _sliding(x, weight, windows, group)
    shape, weight_shape = x.shape, weight.shape

    def input_gradient(grad: Value) -> Value:
        index, size = windows.index(), math.prod(windows.shape)
        filters = reshape(weight, (group, len(weight) // group, -1))
        patches = matmul(transposed(filters), _by_group(grad, group))
        patches = layout.permute(
            reshape(patches, (channels, index.shape[-1], batch, -1)), (2, 0, 3, 1)
        )
        places = index.reshape(-1) % (size + 1)  # the padding collects in one extra place
        sums = layout.spread(reshape(patches, (batch, channels, -1)), 2, places, size + 1)
        return reshape(layout.narrow(sums, 2, 0, size), shape)

    def weight_gradient(grad: Value) -> Value:
        patches = _patches(x, windows.index(), group)
        return reshape(matmul(_by_group(grad, group), transposed(patches)), weight_shape)

    result = _sliding(x.shallow_copy(), weight, windows, group)
    return differentiable(result, (x, input_gradient), (weight, weight_gradient))


def convolve_transposed(x: Value, weight: Value, given: Windows, group: int) -> Value:
    """A convolution, by the mirrored kernel, of the input with zeros between its elements.

    The pads of `given` are cut from the result, and a negative one extends it.
    """
    for axis, (size, stride) in enumerate(zip(given.shape, given.strides, strict=True)):
        span, (before, after) = given.spans[axis], given.pads[axis]
        places = torch.arange(before - span + 1, stride * (size - 1) + span - after)
        present = (places % stride == 0) & (places >= 0) & (places < size * stride)
        x = layout.take_or_fill(x, axis + 2, torch.where(present, places // stride, -1))

    def mirrored(taps: torch.Tensor) -> torch.Tensor:
        swapped = taps.unflatten(0, (group, -1)).transpose(1, 2).flatten(0, 1)
        return swapped.flip(list(range(2, taps.dim())))

    windows = Windows(x.shape[2:], weight.shape[2:], dilations=given.dilations)
    return convolve(x, layout.rearrange(weight, mirrored), windows, group)

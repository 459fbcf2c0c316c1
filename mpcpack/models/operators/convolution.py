"""Convolutions in any number of dimensions."""

from mpcpack.models.operators.registry import Ints, operator
from mpcpack.secret.convolution import convolve, convolve_transposed, with_bias
from mpcpack.secret.values import Value
from mpcpack.secret.windows import AutoPad, Windows, split_padding


def _check_kernel(weight: Value, kernel_shape: Ints) -> None:
    if kernel_shape and list(weight.shape[2:]) != kernel_shape:
        raise ValueError(f"kernel_shape is {kernel_shape}, but the weight is {list(weight.shape)}")


@operator("Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    _check_kernel(weight, kernel_shape)
    windows = Windows(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    return with_bias(convolve(x, weight, windows, group), bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    _check_kernel(weight, kernel_shape)
    kernel = weight.shape[2:]
    given = Windows(x.shape[2:], kernel, strides, dilations, pads)
    for axis, (size, stride) in enumerate(zip(given.shape, given.strides, strict=True)):
        extra, (before, after) = output_padding[axis] if output_padding else 0, given.pads[axis]
        full = stride * (size - 1) + given.spans[axis] + extra
        if output_shape:
            before, after = split_padding(full - output_shape[axis - len(kernel)], auto_pad)
            before, after = max(before, 0), after + min(before, 0)
        elif auto_pad.startswith("SAME"):
            before, after = split_padding(full - size * stride, auto_pad)
        given.pads[axis] = before, after - extra
    return with_bias(convolve_transposed(x, weight, given, group), bias)

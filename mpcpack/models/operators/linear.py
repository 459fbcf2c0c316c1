"""Matrix products and convolutions."""

from typing import TypedDict, Unpack

import torch

from mpcpack.models.operators.registry import operator
from mpcpack.secret.arithmetic import add, matmul, mul, transposed
from mpcpack.secret.convolution import convolve, convolve_transposed, with_bias
from mpcpack.secret.values import Value
from mpcpack.secret.windows import AutoPad, Ints, Windows, split_padding

operator("MatMul")(matmul)


class Sliding(TypedDict, total=False):
    """How a window moves. Torch's layers cannot pad one side more than the other."""

    auto_pad: AutoPad
    dilations: Ints
    pads: Ints
    strides: Ints


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    product = matmul(transposed(a) if transA else a, transposed(b) if transB else b)
    if alpha != 1:
        product = mul(product, alpha)
    return product if c is None else add(product, c if beta == 1 else mul(c, beta))


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    return torch.einsum(equation, *operands)


def _kernel(weight: Value, declared: Ints) -> torch.Size:
    if declared and list(weight.shape[2:]) != declared:
        raise ValueError(f"kernel_shape is {declared}, but the weight is {list(weight.shape)}")
    return weight.shape[2:]


@operator("Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    **sliding: Unpack[Sliding],
) -> Value:
    windows = Windows(x.shape[2:], _kernel(weight, kernel_shape), **sliding)
    return with_bias(convolve(x, weight, windows, group), bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **sliding: Unpack[Sliding],
) -> Value:
    kernel, auto_pad = _kernel(weight, kernel_shape), sliding.pop("auto_pad", "NOTSET")
    given = Windows(x.shape[2:], kernel, **sliding)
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

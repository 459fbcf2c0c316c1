"""CrypTen's methods on the native engine: its conventions, translated to the table or to secret/.

`compat.calls.methods` looks a method up here, and gives the result its dtype. NotImplemented leaves
a call to CrypTen's own code, which is then written in these methods.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import crypten
import torch
from crypten.mpc.primitives import ArithmeticSharedTensor
from torch.nn import functional

from mpcpack import protocols
from mpcpack._scopes import holding
from mpcpack.compat.autograd.losses import binary_cross_entropy, flipped
from mpcpack.compat.fast.products import per_axis
from mpcpack.compat.fast.shares import wrapped
from mpcpack.compat.patching import Method
from mpcpack.compat.tensors.operations import var_arguments
from mpcpack.secret import comparisons, curves, layout, powers, windows
from mpcpack.secret.arithmetic import BILINEAR, matmul, mean, mul, neg, over_public, sub
from mpcpack.secret.steps import require_within
from mpcpack.secret.values import Secret, Value, is_secret, parts
from mpcpack.torch_ops.calls import call
from mpcpack.torch_ops.registry import PRIMITIVES, axes_of


def _torchs(function: Callable[..., Any]) -> Method:
    return lambda *args, **kwargs: call(function, args, kwargs)


def _binary(function: Callable[[Secret, Value], Secret]) -> Method:
    """CrypTen has three names for the other operand."""

    def method(x: Secret, y: Value = None, *, value: Value = None, tensor: Value = None) -> Secret:
        return function(x, y if y is not None else tensor if value is None else value)

    return method


def _matmul(x: Secret, y: Value) -> Secret:
    if x.dim() < 2 or y.dim() < 2 or x.shape[-1] != y.shape[-2]:
        return call(torch.matmul, (x, y), {})
    return matmul(x, y)


def _axes(x: Secret, dim: Any) -> list[int]:
    if dim is not None:
        parts(x)[0].new_empty([0] * x.dim()).sum(dim)  # raises torch's error for a wrong dimension
    return axes_of(x, dim)


def _over_axes(reduce: Callable[[Secret, list[int]], Secret]) -> Method:
    """`reduce` leaves the axes with size one."""

    def method(x: Secret, dim: Any = None, keepdim: bool = False) -> Secret:
        result = reduce(x, axes := _axes(x, dim))
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        return result if keepdim else layout.reshape(result, kept)

    return method


def _max(x: Secret, dim: int | None = None, keepdim: bool = False, one_hot: bool = True) -> Any:
    if dim is None:
        return layout.reshape(PRIMITIVES["amax"](x), ())
    rows = layout.move_axis(x, _axes(x, dim)[0], -1) if x.dim() else layout.reshape(x, [1])
    peak, place = comparisons.largest_and_place(rows)
    shape = layout.reduced_shape(x.shape, [dim]) if keepdim and x.dim() else peak.shape
    if one_hot:
        position = layout.reshape(layout.move_axis(place, -1, dim), x.shape)
    else:
        position = layout.reshape(
            layout.total(mul(place, torch.arange(rows.shape[-1])), [-1]), shape
        )
    return layout.reshape(peak, shape), position


def _min(x: Secret, dim: int | None = None, keepdim: bool = False, one_hot: bool = True) -> Any:
    found = _max(neg(x), dim, keepdim, one_hot)
    return neg(found) if dim is None else (neg(found[0]), found[1])


def _argmax(x: Secret, dim: Any = None, keepdim: bool = False, one_hot: bool = True) -> Secret:
    if dim is not None:
        return _max(x, dim, keepdim, one_hot)[1]
    place = _max(layout.reshape(x, [-1]), 0, False, one_hot)[1]
    return layout.reshape(place, x.shape) if one_hot else place


def _var(x: Secret, *args: Any, **options: Any) -> Secret:
    """Of a single value it is zero, as in CrypTen."""
    dim, biased, keepdim = var_arguments(*args, **options)
    has_several = any(x.shape[axis] > 1 for axis in _axes(x, dim))
    return call(torch.var, (x, dim), {"correction": int(has_several > biased), "keepdim": keepdim})


def _norm(x: Secret, p: Any = "fro", dim: Any = None, keepdim: bool = False) -> Secret:
    options = {"dim": _axes(x, dim) or None, "keepdim": keepdim and dim is not None}
    return call(torch.linalg.vector_norm, (x, 2 if p == "fro" else p), options)


def _power(x: Secret, p: Value) -> Secret:
    return PRIMITIVES["pow"](x, p) if isinstance(p, int | float) else call(torch.pow, (x, p), {})


def _hardtanh(x: Secret, min_value: float = -1, max_value: float = 1, **named: float) -> Secret:
    bounds = {"min_val": min_value, "max_val": max_value} | named
    return call(functional.hardtanh, (x,), bounds)


def _dot(x: Secret, y: Value, weights: Value = None) -> Secret:
    assert x.size() == y.size(), "Number of elements do not match"
    assert weights is None or weights.size() == x.size(), "Incorrect number of weights"
    weighted = x if weights is None else mul(x, weights)
    return matmul(layout.reshape(weighted, [-1]), layout.reshape(y, [-1]))


def _dropout(x: Secret, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """CrypTen's own serves unless it would divide by zero."""
    return call(functional.dropout, (x, p, training, inplace), {}) if p == 1 else NotImplemented


def _convolution(name: str, *order: str) -> Method:
    def convolve(x: Secret, kernel: Value, *args: Any, **options: Any) -> Secret:
        options |= zip((*order, "dilation", "groups"), args, strict=False)
        return call(getattr(torch, name), (x, kernel), options)

    return convolve


def _adding_at(function: Callable[..., Any]) -> Method:
    def method(x: Secret, dim: int, index: torch.Tensor, *source: Value, **named: Value) -> Secret:
        return call(function, (x, dim, index, *source, *named.values()), {})

    return method


def _max_pool2d(
    x: Secret,
    kernel_size: Any,
    padding: Any = 0,
    stride: Any = None,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    kernel, strides, pads, gaps = [
        per_axis(each, 2) for each in (kernel_size, stride or kernel_size, padding or 0, dilation)
    ]
    blank = torch.empty(0, 1, *x.shape[-2:])
    torch.max_pool2d(blank, kernel, strides, pads, gaps, ceil_mode)  # checks the arguments
    index = windows.Windows(
        x.shape[-2:], kernel, strides, gaps, pads * 2, ceil_mode=ceil_mode
    ).index()
    filled = windows.without_padding(index)
    taps = layout.take(layout.reshape(x, (*x.shape[:-2], -1)), -1, filled)
    if not return_indices:
        return comparisons.largest(taps)
    peak, place = comparisons.largest_and_place(taps)
    # Padding repeats the window's first element, whose own place must get the one.
    owners = (filled[..., None] == index[..., None, :]).long()
    place = layout.total(mul(layout.unsqueeze(place, -1), owners), [-2])
    return peak, layout.reshape(place, (*peak.shape, *kernel))


def _batchnorm(
    x: Secret,
    weight: Value,
    bias: Value,
    running_mean: Value = None,
    running_var: Value = None,
    training: bool = False,
    eps: float = 1e-5,
    momentum: float = 0.1,
    inv_var: Value = None,
) -> Secret:
    """`inv_var` only saves work, and is stale once the statistics were loaded or encrypted."""
    state = running_mean, running_var, weight, bias
    return call(functional.batch_norm, (x, *state, training, momentum, eps), {})


def _cosine_similarity(x1: Secret, x2: Value, dim: int = 1, eps: float | None = None) -> Secret:
    arguments = x1, x2, dim if x1.dim() else 0, 1e-8 if eps is None else eps
    return call(functional.cosine_similarity, arguments, {})


def _mean_loss(function: Method, x: Secret, target: Value, skip_forward: bool = False) -> Any:
    is_usual = is_secret(target) and not target.requires_grad
    is_usual &= x.dim() == 2 or function is not functional.cross_entropy
    if skip_forward and is_usual:  # the gradient alone is cheaper, and CrypTen's loses nothing
        return NotImplemented
    assert x.size() == target.size(), "input and target must have the same size"
    for value in (x, target) if function is binary_cross_entropy else ():
        if is_secret(value):
            require_within(value, 0, 1, "a probability")
    loss = function(x, target)
    return sub(loss, loss.detach()) if skip_forward else loss


def _rappor_loss(x: Secret, target: Value, alpha: float, skip_forward: bool = False) -> Any:
    if not alpha or skip_forward:
        return _mean_loss(functional.binary_cross_entropy_with_logits, x, target, skip_forward)
    return _mean_loss(binary_cross_entropy, flipped(x, alpha), target)


_COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
_AS_IN_TORCH = "abs cos erf exp neg relu sigmoid sin sqrt tanh"
_BY_A_PLAN = "cumsum log_softmax prod softmax trace"

TABLE: dict[str, Method] = {
    **{name: PRIMITIVES[name] for name in _AS_IN_TORCH.split()},
    **{name: _binary(PRIMITIVES[name]) for name in ("add", "mul", "sub", *_COMPARISONS)},
    **{f"__{name}__": PRIMITIVES[name] for name in _COMPARISONS},
    **{name: _torchs(getattr(torch.Tensor, name)) for name in _BY_A_PLAN.split()},
    "__rsub__": PRIMITIVES["rsub"],
    "_eqz_2PC": lambda x: comparisons.equal(x, 0),
    "_feature_dropout": _dropout,
    "_ltz": lambda x: comparisons.less(x, 0),
    "argmax": _argmax,
    "argmin": lambda x, *args, **options: _argmax(neg(x), *args, **options),
    "avg_pool2d": _torchs(functional.avg_pool2d),
    "batchnorm": _batchnorm,
    "binary_cross_entropy": partial(_mean_loss, binary_cross_entropy),
    "binary_cross_entropy_with_logits": partial(
        _mean_loss, functional.binary_cross_entropy_with_logits
    ),
    "conv1d": _convolution("conv1d", "padding", "stride"),
    "conv2d": _convolution("conv2d", "stride", "padding"),
    "conv_transpose1d": _convolution("conv_transpose1d", "stride", "padding"),
    "conv_transpose2d": _convolution("conv_transpose2d", "stride", "padding"),
    "cosine_similarity": _cosine_similarity,
    "cossin": lambda x: (curves.cos(x), curves.sin(x)),
    "cross_entropy": partial(_mean_loss, functional.cross_entropy),
    "div": _binary(powers.divide),
    "dot": _dot,
    "dropout": _dropout,
    "hardtanh": _hardtanh,
    "index_add": _adding_at(torch.index_add),
    "inv_sqrt": powers.rsqrt,
    "log": lambda x, input_in_01=False: powers.log(x),
    "matmul": _binary(_matmul),
    "max": _max,
    "max_pool2d": _max_pool2d,
    "mean": _over_axes(mean),
    "min": _min,
    "norm": _norm,
    "pos_pow": _power,
    "pow": _power,
    "rappor_loss": _rappor_loss,
    "reciprocal": lambda x, input_in_01=False: powers.divide(1, x),
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "scatter_add": _adding_at(torch.scatter_add),
    "square": lambda x: mul(x, x),
    "sum": _over_axes(layout.total),
    "var": _var,
}


def on_primitives(
    op: str, x: ArithmeticSharedTensor, y: Any, options: dict[str, Any] | None
) -> ArithmeticSharedTensor:
    """A product or quotient of the tensors that an MPCTensor holds."""
    left = wrapped(x, crypten.mpc.arithmetic)
    right = wrapped(y, crypten.mpc.arithmetic) if isinstance(y, ArithmeticSharedTensor) else y
    return (over_public(left, right) if op == "div" else BILINEAR[op](left, right, options))._tensor


def inside(model: crypten.nn.Module | torch.nn.Module) -> AbstractContextManager[None]:
    """Surrounds a call of a model, whose weights stay open under their masks from then on."""
    operations = protocols.current()
    for module in () if operations.in_model else model.modules():
        for held in filter(is_secret, (*module._parameters.values(), *module._buffers.values())):
            operations.keep(parts(held)[0])
    return holding(operations, in_model=True)

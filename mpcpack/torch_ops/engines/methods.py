"""CrypTen's approximations and reductions, with its conventions, on `engine.functions`.

An engine that lists these hooks runs the same code for plain tensors as for converted models.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import crypten
import torch
from crypten.mpc import MPCTensor

from mpcpack.compat.patching import Method
from mpcpack.compat.stubs import Hook
from mpcpack.compat.tensors.reductions import var_arguments, with_torch_names
from mpcpack.secret import comparisons, curves, layout, norms, powers, windows
from mpcpack.secret.arithmetic import matmul, mean, mul, neg, sub
from mpcpack.secret.values import Value, differentiable, fraction_bits, is_secret
from mpcpack.torch_ops.engines import training


def _axes(x: Value, dim: Any) -> list[int]:
    x.share.new_empty([0] * x.dim()).sum(dim)  # raises torch's error for a wrong dimension
    return [dim] if isinstance(dim, int) else list(dim or range(x.dim()))


def _reduced(x: Value, dim: Any, keepdim: bool, reduce: Callable[[Value], Value]) -> Value:
    """`reduce` takes the last axis, and leaves it with size one."""
    axes = [axis % x.dim() for axis in _axes(x, dim)]
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    shape = layout.reduced_shape(x.shape, axes) if keepdim else kept
    return layout.reshape(reduce(layout.gather_axes(x, axes)), shape)


def _abs(x: Value) -> Value:
    """As in torch, the gradient at 0 is 0, so that an L1 loss leaves an exact answer alone."""

    def gradient(grad: Value) -> Value:
        return mul(grad, sub(1, comparisons.below(x, [0, 2.0 ** -fraction_bits(x)]).sum(0)))

    with crypten.no_grad():
        result = comparisons.absolute(x)
    return differentiable(result, (x, gradient))


def _softmax(x: Value, dim: int) -> Value:
    return powers.softmax(x, *_axes(x, dim))


def _log_softmax(x: Value, dim: int) -> Value:
    return sub(x, _reduced(x, dim, True, powers.log_sum_exp))


def _max(x: Value, dim: int | None = None, keepdim: bool = False, one_hot: bool = True) -> Any:
    if dim is None:
        return comparisons.largest(x.reshape(-1))
    peak, place = comparisons.largest_and_place(layout.move_axis(x, _axes(x, dim)[0], -1))
    if one_hot:
        return peak.unsqueeze(dim) if keepdim else peak, layout.move_axis(place, -1, dim)
    index = mul(place, torch.arange(x.shape[dim])).sum(-1)
    return (peak.unsqueeze(dim), index.unsqueeze(dim)) if keepdim else (peak, index)


def _min(x: Value, dim: int | None = None, keepdim: bool = False, one_hot: bool = True) -> Any:
    found = _max(neg(x), dim, keepdim, one_hot)
    return neg(found) if dim is None else (neg(found[0]), found[1])


def _argmax(x: Value, dim: int | None = None, keepdim: bool = False, one_hot: bool = True) -> Value:
    with crypten.no_grad():
        if dim is not None:
            return _max(x, dim, keepdim, one_hot)[1]
        place = _max(x.reshape(-1), 0, False, one_hot)[1]
        return place.reshape(x.shape) if one_hot else place


def _var(x: Value, *args: Any, **options: Any) -> Value:
    dim, biased, keepdim = var_arguments(*args, **options)

    def variance(rows: Value) -> Value:
        return norms.mean_square(sub(rows, mean(rows, [-1])), max(rows.shape[-1] - (not biased), 1))

    return _reduced(x, dim, keepdim, variance)


@with_torch_names
def _norm(x: Value, p: Any = "fro", dim: Any = None, keepdim: bool = False) -> Value:
    if p == "nuc":
        raise NotImplementedError("Nuclear norm is not implemented")
    if p != "fro" and not (isinstance(p, int | float) and p >= 1):
        raise ValueError(f"A p-norm needs a p of 1 or more, not {p!r}.")

    def norm(rows: Value) -> Value:
        if p in ("fro", 2):
            return norms.length(rows)
        sizes = _abs(rows)
        if p == 1:
            return layout.total(sizes, [-1])
        peak = comparisons.largest(sizes).unsqueeze(-1)
        if p == math.inf:
            return peak
        peak = peak.detach()  # the norm is the same whatever it is scaled by
        sums = layout.total(_pow(powers.divide(sizes, peak), p), [-1])
        return mul(_pow(sums, 1 / p), peak)

    return _reduced(x, dim, keepdim and dim is not None, norm)


def _pow(x: Value, p: Any) -> Value:
    result = powers.power(x, p if is_secret(p) else torch.as_tensor(p, dtype=torch.float64))
    return x.clone() if result is x else result


def _pair(value: Any) -> list[int]:
    return [value] * 2 if isinstance(value, int) else list(value) * (3 - len(value))


def _max_pool2d(
    x: Value,
    kernel_size: Any,
    padding: Any = 0,
    stride: Any = None,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    kernel, strides, pads, gaps = [
        _pair(each) for each in (kernel_size, stride or kernel_size, padding or 0, dilation)
    ]
    blank = torch.empty(0, 1, *x.shape[-2:])
    torch.max_pool2d(blank, kernel, strides, pads, gaps, ceil_mode)  # checks the arguments
    index = windows.Windows(
        x.shape[-2:], kernel, strides, gaps, pads * 2, ceil_mode=ceil_mode
    ).index()
    filled = windows.without_padding(index)
    taps = layout.take(x.reshape(*x.shape[:-2], -1), -1, filled)
    if not return_indices:
        return comparisons.largest(taps)
    peak, place = comparisons.largest_and_place(taps)
    # Padding repeats the window's first element, whose own place must get the one.
    owners = (filled[..., None] == index[..., None, :]).long()
    place = mul(place.unsqueeze(-1), owners).sum(-2)
    return peak, place.reshape(*peak.shape, *kernel)


_ELEMENTWISE: dict[str, Method] = {
    "abs": _abs,
    "cos": curves.cos,
    "cossin": lambda x: (curves.cos(x), curves.sin(x)),
    "div": lambda x, y: powers.divide(x, y),
    "erf": curves.erf,
    "exp": powers.exp,
    "inv_sqrt": powers.rsqrt,
    "log": lambda x, input_in_01=False: powers.log(x),
    "pos_pow": _pow,
    "pow": _pow,
    "reciprocal": lambda x, input_in_01=False: powers.divide(1, x),
    "relu": comparisons.relu,
    "sigmoid": curves.sigmoid,
    "sin": curves.sin,
    "sqrt": powers.sqrt,
    "tanh": curves.tanh,
}
_METHODS: dict[str, Method] = _ELEMENTWISE | {
    "argmax": _argmax,
    "argmin": lambda x, *args, **options: _argmax(neg(x), *args, **options),
    "avg_pool2d": torch.nn.functional.avg_pool2d,
    "log_softmax": _log_softmax,
    "max": _max,
    "max_pool2d": _max_pool2d,
    "min": _min,
    "norm": _norm,
    "softmax": _softmax,
    "var": _var,
}


def _applies(name: str, x: Value, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if x.ptype != crypten.mpc.arithmetic:
        return False
    if name == "div":
        return is_secret(*args, *kwargs.values())
    return name in _ELEMENTWISE or bool(x.share.dim() and x.share.numel())


def _method(name: str, original: Method) -> Method:
    def method(x: Value, *args: Any, **kwargs: Any) -> Any:
        chosen = _METHODS[name] if _applies(name, x, args, kwargs) else original
        return chosen(x, *args, **kwargs)

    return method


def _by_method(name: str, x: Value, *args: Any, **kwargs: Any) -> Any:
    """Through the class, so that observers see the same operation as without autograd."""
    if _applies(name, x, args, kwargs):
        return getattr(MPCTensor, name)(x, *args, **kwargs)
    return NotImplemented


def _of_two_secrets(product: Method, x: Value, *args: Any, **kwargs: Any) -> Any:
    """CrypTen computes the gradients of both operands, even if one is the data."""
    others = [*args, *kwargs.values()]
    return product(x, *others) if len(others) == 1 and is_secret(*others) else NotImplemented


def _matmul(x: Value, y: Value) -> Any:
    """`matmul` reshapes other operands, and a rank that records no gradient would not."""
    return matmul(x, y) if x.dim() == y.dim() > 1 else NotImplemented


# These record their own gradients, so they pass by CrypTen's.
_RECORDED: dict[str, Method] = {
    **{name: partial(_by_method, name) for name in _METHODS},
    **training.FORMULAS,
    "matmul": partial(_of_two_secrets, _matmul),
    "mul": partial(_of_two_secrets, mul),
}


def _preferring(ours: Method | None, x: Value, cryptens: Method) -> Method:
    if ours is None:
        return cryptens

    def forward(*args: Any, **kwargs: Any) -> Any:
        result = ours(x, *args, **kwargs)
        return cryptens(*args, **kwargs) if result is NotImplemented else result

    return forward


def _recorded(find: Method) -> Method:
    return lambda x, name, *rest: _preferring(_RECORDED.get(name), x, find(x, name, *rest))


def _unrecorded(find: Method) -> Method:
    formulas = training.FORMULAS
    return lambda x, formula: _preferring(formulas.get(formula.name), x, find(x, formula))


def hooks() -> list[Hook]:
    return [
        *((MPCTensor, name, partial(_method, name)) for name in _METHODS),
        (MPCTensor, "_get_autograd_forward_function", _recorded),
        (MPCTensor, "_get_forward_function_no_ctx", _unrecorded),
        *training.hooks(),
    ]

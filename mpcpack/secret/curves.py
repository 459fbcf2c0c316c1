"""Activation functions and waves, which hold for every input that the ring can hold."""

from collections.abc import Callable

import torch
from torch.nn import functional

from mpcpack.protocols import Operations, Share, powers
from mpcpack.secret.arithmetic import mul, neg, sub
from mpcpack.secret.steps import elementwise
from mpcpack.secret.values import Secret, Value, differentiable, is_secret

Curve = Callable[[Value], Value]
Exact = Callable[[torch.Tensor], torch.Tensor]


def joined(exact: Exact, secret: Curve, gradient: Callable[..., Secret]) -> Curve:
    """A function's public and secret forms. `gradient` also gets the input and the output."""

    def evaluate(x: Value) -> Value:
        if not is_secret(x):
            return exact(x)
        y = secret(x.shallow_copy())
        output = y.shallow_copy()
        return differentiable(y, (x, lambda grad: gradient(grad, x, output)))

    return evaluate


def curve(exact: Exact, secret: Curve, slope: Callable[[Secret, Secret], Secret]) -> Curve:
    """For a function whose slope, from the input and the output, is a number that fits."""
    return joined(exact, secret, lambda grad, x, y: mul(grad, slope(x, y)))


def _pieces(name: str, left: int, right: int | None) -> Curve:
    return elementwise(name, powers.piecewise, name, left, right, 0)


def _ramp(name: str, exact: Exact, slope: Curve) -> Curve:
    return curve(exact, _pieces(name, 0, None), lambda x, _: slope(x))


def _tanh(ops: Operations, x: Share, bits: int) -> Share:
    return ops.plus(powers.piecewise(ops, x, bits, "sigmoid", 0, 2, 1), -1 << bits)


def _series(ops: Operations, x: Share, bits: int, name: str) -> Share:
    return ops.series(name, x, bits, bits)


def series(name: str) -> Curve:
    """A stored curve, on its interval alone. No gradient."""
    return elementwise(name, _series, name)


_sigmoid, _erf_slope = _pieces("sigmoid", 0, 1), _pieces("erf_slope", 0, 0)
_sin, _cos = elementwise("sin", powers.wave, "sin"), elementwise("cos", powers.wave, "cos")

sigmoid = joined(torch.sigmoid, _sigmoid, lambda grad, _, y: mul(mul(grad, y), sub(1, y)))
tanh = curve(torch.tanh, elementwise("tanh", _tanh), lambda _, y: sub(1, mul(y, y)))
erf = curve(torch.erf, _pieces("erf", -1, 1), lambda x, _: _erf_slope(x))
gelu = _ramp("gelu", functional.gelu, _pieces("gelu_slope", 0, 1))
gelu_tanh = _ramp(
    "gelu_tanh", lambda x: functional.gelu(x, approximate="tanh"), _pieces("gelu_tanh_slope", 0, 1)
)
softplus = _ramp("softplus", functional.softplus, _sigmoid)
sin = curve(torch.sin, _sin, lambda x, _: _cos(x))
cos = curve(torch.cos, _cos, lambda x, _: neg(_sin(x)))

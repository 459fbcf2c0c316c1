"""Activation functions that hold for every input that the ring can hold.

Each is a step or a ramp plus a tail that dies away from zero. Only the tail is interpolated, and
only near zero: further out it is exactly zero, where a polynomial would explode.
"""

import math
from collections.abc import Callable

import crypten
import torch
from torch.nn import functional

from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.comparisons import floor, less, negation
from mpcpack.secret.series import Series
from mpcpack.secret.values import Value, differentiable, is_secret, unless_fused

Curve = Callable[[Value], Value]
Exact = Callable[[torch.Tensor], torch.Tensor]


def _fold_at_zero(x: Value, tail: Series) -> tuple[Value, Value, Value]:
    """Whether x is negative, |x|, and the tail at |x|."""
    negative = less(x, 0)
    magnitude = mul(x, sub(1, mul(negative, 2)))
    near = less(magnitude, tail.high)
    return negative, magnitude, mul(tail(mul(magnitude, near)), near)


def _step(exact: Exact, low: int, reach: float, degree: int) -> Curve:
    """A function that goes from `low` to 1 and is symmetric about its middle."""
    tail = Series(lambda a: 1 - exact(a), 0, reach, degree)

    def evaluate(x: Value) -> Value:
        negative, _, gap = _fold_at_zero(x, tail)
        upper = sub(1, gap)
        return add(upper, mul(negative, add(mul(gap, 2), low - 1)))

    return evaluate


def _ramp(exact: Exact, reach: float, degree: int) -> Curve:
    """A function that differs from ReLU by the same amount at x and -x."""
    tail = Series(lambda a: exact(-a), 0, reach, degree)

    def evaluate(x: Value) -> Value:
        negative, magnitude, gap = _fold_at_zero(x, tail)
        return add(mul(magnitude, negation(negative)), gap)

    return evaluate


def _bump(exact: Exact, reach: float, degree: int) -> Curve:
    tail = Series(exact, 0, reach, degree)
    return lambda x: _fold_at_zero(x, tail)[2]


def _slope_of(exact: Exact) -> Exact:
    return lambda x: (exact(x + 1e-4) - exact(x - 1e-4)) / 2e-4


def joined(exact: Exact, secret: Curve, gradient: Callable[[Value, Value, Value], Value]) -> Curve:
    """A function's public and secret forms. `gradient` also gets the input and the output."""

    def evaluate(x: Value) -> Value:
        if not is_secret(x):
            return exact(x)
        with crypten.no_grad():
            y = secret(x)
        output = y.shallow_copy()
        return differentiable(y, (x, lambda grad: gradient(grad, x, output)))

    return evaluate


def curve(exact: Exact, secret: Curve, slope: Callable[[Value, Value], Value]) -> Curve:
    """For a function whose slope, from the input and the output, is a number that fits."""
    return joined(exact, secret, lambda grad, x, y: mul(grad, slope(x, y)))


def _smooth_relu(name: str, exact: Exact, reach: float, degree: int) -> Curve:
    slope = unless_fused(f"{name}_slope")(_step(_slope_of(exact), 0, reach, degree + 2))
    return curve(exact, unless_fused(name)(_ramp(exact, reach, degree)), lambda x, _: slope(x))


_sigmoid = unless_fused("sigmoid")(_step(torch.sigmoid, 0, 10, 13))
_tanh = unless_fused("tanh")(_step(torch.tanh, -1, 5.5, 15))
_erf = unless_fused("erf")(_step(torch.erf, -1, 3, 10))
_erf_slope = unless_fused("erf_slope")(_bump(_slope_of(torch.erf), 3.25, 12))

sigmoid = curve(torch.sigmoid, _sigmoid, lambda _, y: mul(y, sub(1, y)))
tanh = curve(torch.tanh, _tanh, lambda _, y: sub(1, mul(y, y)))
erf = curve(torch.erf, _erf, lambda x, _: _erf_slope(x))
gelu = _smooth_relu("gelu", functional.gelu, 4, 8)
gelu_tanh = _smooth_relu("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh"), 4, 8)
softplus = _smooth_relu("softplus", functional.softplus, 10, 12)

_ONE_TURN = Series(lambda turns: torch.sin(math.tau * turns), 0, 1, 11)


@unless_fused("wave")
def _wave(x: Value, phase: float) -> Value:
    """The sine of x and `phase` turns."""
    turns = add(mul(x, 1 / math.tau), phase)
    return _ONE_TURN(sub(turns, floor(turns)))


sin = curve(torch.sin, lambda x: _wave(x, 0), lambda x, _: _wave(x, 0.25))
cos = curve(torch.cos, lambda x: _wave(x, 0.25), lambda x, _: _wave(x, 0.5))

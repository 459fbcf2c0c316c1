"""Scaling to unit mean square, the core of every normalization layer."""

import math
from typing import NamedTuple

import crypten
import torch

from mpcpack.secret.arithmetic import add, dot, mean, mul, sub
from mpcpack.secret.powers import Ladder, scaled_rsqrt
from mpcpack.secret.values import Value, differentiable, fixed, is_secret, unless_fused
from mpcpack.torch_ops import engines as engine

_ROUGH = 256  # the first estimate squares x / 256, so that it cannot overflow
_GAINS = (16, 1, 1 / 16, 1 / 256, 1 / 4096)


class Normalized(NamedTuple):
    values: Value
    inverse_scale: Value  # what the input was multiplied by; it carries no gradient if secret


@unless_fused("unit_rms")
def _unit_rms(x: Value, epsilon: float) -> tuple[Value, Value]:
    """Fixed point holds neither the square of 0.001 nor that of 100,000.

    So a rough sum of squares first picks a power of two that brings each row near one.
    """
    count = x.shape[-1]
    ceiling = 16 * max(count, 64)  # on a row's sum of squares, after its gain
    with crypten.no_grad():
        small = mul(fixed(x), 1 / _ROUGH)
        rough = add(dot(small, small), count * epsilon / _ROUGH**2)
        ladder = Ladder(rough, [ceiling / (gain * _ROUGH) ** 2 for gain in _GAINS[:-1]])
        gain = ladder.look_up(_GAINS)
        scaled = mul(x, gain)
        # The gain of a row that epsilon alone would push past the ceiling is never chosen.
        padding = ladder.look_up([min(count * epsilon * g**2, 2 * ceiling) for g in _GAINS])
        squares = add(dot(scaled, scaled), padding)
        inverse = scaled_rsqrt(squares, math.sqrt(count), most=256 * ceiling)
        return mul(scaled, inverse), mul(gain, inverse)


def unit_rms(x: Value, epsilon: float) -> Normalized:
    """x / sqrt(mean(x^2) + epsilon) over the last axis."""
    if not is_secret(x):
        inverse = torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
        return Normalized(x * inverse, inverse)
    count = x.shape[-1]
    result, inverse_scale = _unit_rms(x, epsilon)
    y = result.shallow_copy()

    def gradient(grad: Value) -> Value:
        return mul(sub(grad, mul(y, mul(dot(grad, y), 1 / count))), inverse_scale)

    return Normalized(differentiable(result, (x, gradient)), inverse_scale)


def standardize(x: Value, epsilon: float) -> tuple[Normalized, Value]:
    """`unit_rms` of x less its mean over the last axis, and that mean."""
    average = mean(x, [-1])
    values, inverse_scale = unit_rms(sub(x, average), epsilon)
    if is_secret(x) and engine.current().exact:
        # A constant in the gradient has no effect, except to magnify the rounding of the mean.
        centred = values, lambda grad: sub(grad, mean(grad, [-1]))
        values = differentiable(values.shallow_copy(), centred)
    return Normalized(values, inverse_scale), average


@unless_fused("mean_square")
def _mean_square(x: Value, divisor: float) -> Value:
    return mul(dot(x, x), 1 / divisor)


def mean_square(x: Value, divisor: float) -> Value:
    """sum(x^2) / divisor over the last axis, which stays with size one."""
    if not is_secret(x):
        return x.square().sum(-1, keepdim=True) / divisor
    with crypten.no_grad():
        result = _mean_square(x, divisor)
    return differentiable(result, (x, lambda grad: mul(mul(grad, x), 2 / divisor)))


def length(x: Value) -> Value:
    """The Euclidean norm over the last axis, which stays with size one. Nothing is squared."""
    if not is_secret(x):
        return x.square().sum(-1, keepdim=True).sqrt()
    with crypten.no_grad():
        direction = mul(unit_rms(x, 0).values, x.shape[-1] ** -0.5)
        result = dot(x, direction)
    return differentiable(result, (x, lambda grad: mul(grad, direction)))

"""Scaling to unit mean square, the core of every normalization layer."""

import torch

from mpcpack import protocols
from mpcpack.protocols import statistics
from mpcpack.secret.arithmetic import dot, mean, mul, sub
from mpcpack.secret.values import (
    Secret,
    Value,
    differentiable,
    fixed_ring,
    from_ring,
    gradient_precision,
    is_secret,
    ring_rows,
    step,
)


@step("unit_rms")
def _unit_rms(x: Secret, epsilon: float) -> tuple[Secret, Secret]:
    rows, bits = ring_rows(x, fixed_ring)
    fine = max(bits, gradient_precision())  # a gradient is multiplied by the gain
    values, gain = protocols.current().as_one(statistics.unit_rms, rows, bits, epsilon, fine)
    return from_ring(values, x.shape, bits), from_ring(gain, (*x.shape[:-1], 1), fine)


def unit_rms(x: Value, epsilon: float) -> Value:
    """x / sqrt(mean(x^2) + epsilon) over the last axis."""
    if not is_secret(x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    count = x.shape[-1]
    result, inverse_scale = _unit_rms(x, epsilon)
    y = result.shallow_copy()

    def gradient(grad: Value) -> Value:
        return mul(sub(grad, mul(y, mul(dot(grad, y), 1 / count))), inverse_scale)

    return differentiable(result, (x, gradient))


def standardize(x: Value, epsilon: float) -> Value:
    """`unit_rms` of x less its mean over the last axis."""
    values = unit_rms(sub(x, mean(x, [-1])), epsilon)
    if not is_secret(x):
        return values
    # A constant in the gradient has no effect, except to magnify the rounding of the mean.
    return differentiable(values.shallow_copy(), (values, lambda grad: sub(grad, mean(grad, [-1]))))


@step("mean_square")
def _mean_square(x: Secret, divisor: float) -> Secret:
    rows, bits = ring_rows(x, fixed_ring)
    result = protocols.current().as_one(statistics.mean_square, rows, bits, divisor)
    return from_ring(result, (*x.shape[:-1], 1), bits)


def mean_square(x: Value, divisor: float) -> Value:
    """sum(x^2) / divisor over the last axis, which stays with size one."""
    if not is_secret(x):
        return x.square().sum(-1, keepdim=True) / divisor
    result = _mean_square(x, divisor)
    return differentiable(result, (x, lambda grad: mul(mul(grad, x), 2 / divisor)))


@step("length")
def _length(x: Secret) -> Secret:
    rows, bits = ring_rows(x, fixed_ring)
    result = protocols.current().as_one(statistics.root_mean_square, rows, bits, 1)
    return from_ring(result, (*x.shape[:-1], 1), bits)


def length(x: Value) -> Value:
    """The Euclidean norm over the last axis, which stays with size one. Its square need not fit."""
    if not is_secret(x):
        return x.square().sum(-1, keepdim=True).sqrt()

    def gradient(grad: Secret) -> Secret:
        return mul(mul(grad, _unit_rms(x, 0)[0]), x.shape[-1] ** -0.5)

    return differentiable(_length(x), (x, gradient))

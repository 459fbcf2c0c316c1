"""Scaling to unit mean square, the core of every normalization layer."""

from mpcpack import protocols
from mpcpack.protocols import statistics
from mpcpack.secret.arithmetic import dot, mean, mul, sub
from mpcpack.secret.steps import fixed_ring, from_ring, ring_rows, rowwise, step
from mpcpack.secret.values import Secret, differentiable, gradient_precision

_mean_square = rowwise("mean_square", statistics.mean_square)
_length = rowwise("length", statistics.root_mean_square)


@step("unit_rms")
def _unit_rms(x: Secret, epsilon: float) -> tuple[Secret, Secret]:
    rows, bits = ring_rows(x, fixed_ring)
    fine = max(bits, gradient_precision())  # a gradient is multiplied by the gain
    values, gain = protocols.current().as_one(statistics.unit_rms, rows, bits, epsilon, fine)
    return from_ring(values, x.shape, bits), from_ring(gain, (*x.shape[:-1], 1), fine)


def unit_rms(x: Secret, epsilon: float) -> Secret:
    """x / sqrt(mean(x^2) + epsilon) over the last axis."""
    count = x.shape[-1]
    result, inverse_scale = _unit_rms(x, epsilon)
    y = result.shallow_copy()

    def gradient(grad: Secret) -> Secret:
        return mul(sub(grad, mul(y, mul(dot(grad, y), 1 / count))), inverse_scale)

    return differentiable(result, (x, gradient))


def standardize(x: Secret, epsilon: float) -> Secret:
    """`unit_rms` of x less its mean over the last axis."""
    values = unit_rms(sub(x, mean(x, [-1])), epsilon)
    # A constant in the gradient has no effect, except to magnify the rounding of the mean.
    return differentiable(values.shallow_copy(), (values, lambda grad: sub(grad, mean(grad, [-1]))))


def mean_square(x: Secret, divisor: float) -> Secret:
    """sum(x^2) / divisor over the last axis, which stays with size one."""
    result = _mean_square(x, divisor)
    return differentiable(result, (x, lambda grad: mul(mul(grad, x), 2 / divisor)))


def length(x: Secret) -> Secret:
    """The Euclidean norm over the last axis, which stays with size one. Its square need not fit."""

    def gradient(grad: Secret) -> Secret:
        return mul(mul(grad, _unit_rms(x, 0)[0]), x.shape[-1] ** -0.5)

    return differentiable(_length(x, 1), (x, gradient))

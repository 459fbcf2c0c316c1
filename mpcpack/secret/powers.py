"""Exponentials, logarithms, roots and quotients over the whole fixed-point range."""

import numpy as np
import torch

from mpcpack import protocols
from mpcpack.protocols import Operations, Share, powers, statistics
from mpcpack.secret.arithmetic import add, mul, neg, over_public, sub
from mpcpack.secret.comparisons import floor, less, when_negative
from mpcpack.secret.curves import curve, joined
from mpcpack.secret.layout import move_axis, total, unbroadcast
from mpcpack.secret.publics import as_public
from mpcpack.secret.steps import elementwise, from_ring, ring, rowwise, step
from mpcpack.secret.values import Secret, Value, differentiable, is_secret, parts, precision


def _decay(ops: Operations, x: Share, bits: int) -> Share:
    return powers.decay(ops, x, bits, bits)


def _log(ops: Operations, x: Share, bits: int) -> Share:
    return powers.log(ops, x, bits, bits)


_sqrt, _rsqrt = elementwise("sqrt", powers.sqrt), elementwise("rsqrt", powers.rsqrt)
_softmax = rowwise("softmax", statistics.softmax)
_log_sum_exp = rowwise("log_sum_exp", statistics.log_sum_exp)


@step("divide")
def _divide(a: Value, b: Secret) -> Secret:
    top, a_bits = parts(a) if is_secret(a) else (as_public(a).double(), 0)
    shape = torch.broadcast_tensors(top, parts(b)[0])[0].shape
    divisor, b_bits = ring(b)
    bits = max(a_bits, b_bits) or precision()
    operands = np.atleast_1d(top.numpy()), divisor, a_bits, b_bits, bits
    return from_ring(protocols.current().as_one(powers.divide, *operands), shape, bits)


def divide(a: Value, b: Value) -> Value:
    """a / b. Dividing by a secret zero gives zero."""
    if not is_secret(b):
        return over_public(a, b) if is_secret(a) else a / b
    result = _divide(a, b)
    quotient, shape = result.shallow_copy(), getattr(a, "shape", ())
    return differentiable(
        result,
        (a, lambda grad: unbroadcast(_divide(grad, b), shape)),
        (b, lambda grad: unbroadcast(neg(_divide(mul(grad, quotient), b)), b.shape)),
    )


def _sqrt_gradient(grad: Secret, x: Secret, _: Secret) -> Secret:
    # The root of an x under 1 needs more bits, so it is taken of 256 x.
    _, _, small_x, small_grad = when_negative(sub(x, 1), x, grad)
    return divide(add(grad, mul(small_grad, 15)), mul(_sqrt(add(x, mul(small_x, 255))), 2))


# e^x for x <= 0, and exactly zero far out, where masked scores lie.
decay = curve(torch.exp, elementwise("decay", _decay), lambda _, y: y)
exp = curve(torch.exp, elementwise("exp", powers.exp), lambda _, y: y)
# These slopes fall below the resolution where a large gradient still needs their digits.
log = joined(torch.log, elementwise("log", _log), lambda grad, x, _: divide(grad, x))
sqrt = joined(torch.sqrt, _sqrt, _sqrt_gradient)
rsqrt = joined(torch.rsqrt, _rsqrt, lambda grad, x, y: divide(mul(mul(grad, y), -0.5), x))


def whole_quotient(a: Value, b: Value) -> Value:
    """floor(a / b), exactly, for a >= 0 and b > 0 of which at least one is secret."""
    a, b = (x.shallow_copy() if is_secret(x) else x for x in (a, b))
    quotient: Value = 0
    for _ in range(3):  # each pass removes the relative error of the one before
        rest = sub(a, mul(quotient, b))
        quotient = add(quotient, floor(add(divide(rest, b), 0.5)))
    return sub(quotient, less(a, mul(quotient, b)))


def softmax(x: Secret, axis: int) -> Secret:
    result = _softmax(x := move_axis(x, axis, -1))
    y = result.shallow_copy()

    def gradient(grad: Secret) -> Secret:
        return mul(y, sub(grad, total(mul(grad, y), [-1])))

    return move_axis(differentiable(result, (x, gradient)), -1, axis)


def log_sum_exp(x: Secret) -> Secret:
    """Over the last axis, which stays with size one."""
    return differentiable(_log_sum_exp(x), (x, lambda grad: mul(grad, _softmax(x))))

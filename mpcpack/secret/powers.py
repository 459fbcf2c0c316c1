"""Exponentials, logarithms, roots and quotients over the whole fixed-point range.

One batch of comparisons finds a secret's order of magnitude. That brings it into a short interval,
where a series is accurate, and picks the factor that scales the answer back.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import crypten
import torch

from mpcpack.secret.arithmetic import add, mul, neg, sub, weighted_sum
from mpcpack.secret.comparisons import (
    absolute,
    below,
    floor,
    fold,
    largest,
    less,
    negation,
    polarity,
    when_negative,
)
from mpcpack.secret.curves import curve, joined
from mpcpack.secret.layout import move_axis, stack, total, unbroadcast
from mpcpack.secret.series import Series
from mpcpack.secret.values import (
    Value,
    differentiable,
    fixed,
    fused,
    is_secret,
    precision,
    unless_fused,
)
from mpcpack.torch_ops import engines as engine

_EXP_FLOOR = -16
_FOURTH_ROOT_OF_EXP = Series(lambda x: torch.exp(x / 4), _EXP_FLOOR, 0, 8)
_RSQRT = Series(torch.rsqrt, 1, 4, 8)
_RECIPROCAL = Series(torch.reciprocal, 1, 4, 10)
_LOG = Series(torch.log, 1, 4, 8)


class Ladder:
    """Places a secret between ascending public bounds, to look up public tables by its place."""

    def __init__(self, x: Value, bounds: Sequence[float]) -> None:
        self._below = below(x, bounds) if bounds else None

    def look_up(self, table: Sequence[float]) -> Value:
        """table[0] under the first bound, and table[-1] from the last bound on. No messages."""
        grid = [round(entry * 2 ** precision()) / 2 ** precision() for entry in table]
        if self._below is None:
            return grid[0]
        steps = [lower - upper for lower, upper in pairwise(grid)]
        return add(weighted_sum(self._below, steps), grid[-1])


class _Scientific:
    """A positive secret as mantissa * 4^exponent, with the mantissa in [1, 4].

    Known bounds on the secret save comparisons. Without a lower one it may be zero.
    """

    def __init__(self, x: Value, least: float = 0, most: float = math.inf) -> None:
        bits = precision()
        exponents = range(-(bits // 2), min(bits, 31 - bits) + 1)
        self._exponents = [e for e in exponents if 4.0 ** (e + 1) > least and 4.0**e < most]
        self._skipped = 1 if least else 0
        self._ladder = Ladder(x, [4.0**exponent for exponent in self._exponents][self._skipped :])
        # 4^-exponent may lie below the resolution, but its root does not.
        self.root_scale = self.of_exponent(lambda exponent: 2.0**-exponent, at_zero=0)
        scaled = mul(mul(fixed(x), self.root_scale), self.root_scale)
        self.mantissa = add(scaled, self.of_exponent(lambda _: 0, at_zero=1))

    def of_exponent(self, function: Callable[[int], float], at_zero: float | None = None) -> Value:
        table = [function(exponent) for exponent in self._exponents]
        table.insert(0, table[0] if at_zero is None else at_zero)
        return self._ladder.look_up(table[self._skipped :])


@unless_fused("decay")
def exp_of_negative(x: Value) -> Value:
    """e^x for a secret x <= 0; exactly zero far out, where masked scores lie. No gradient."""
    with crypten.no_grad():
        near = less(_EXP_FLOOR, x)
        root = _FOURTH_ROOT_OF_EXP(mul(x, near))
        return mul(root.square().square(), near)


@unless_fused("exp")
def _exp(x: Value) -> Value:
    tops = range(int((62 - 2 * precision()) * math.log(2)) + 1)
    ladder = Ladder(x, [top + 2.0 ** -precision() for top in tops])
    rest = mul(sub(x, ladder.look_up([*tops, 0])), ladder.look_up([1] * len(tops) + [0]))
    return mul(exp_of_negative(rest), ladder.look_up([math.exp(top) for top in [*tops, tops[-1]]]))


@unless_fused("rsqrt")
def scaled_rsqrt(x: Value, factor: float = 1, most: float = math.inf) -> Value:
    """factor / sqrt(x) for a secret, without first rounding 1 / sqrt(x). No gradient."""
    with crypten.no_grad():
        number = _Scientific(x, most=most)
        return mul(_RSQRT(number.mantissa), number.of_exponent(lambda e: factor * 2.0**-e))


@unless_fused("sqrt")
def _sqrt(x: Value) -> Value:
    number = _Scientific(x)
    return mul(mul(x, number.root_scale), _RSQRT(number.mantissa))


@unless_fused("log")
def _log(x: Value, least: float = 0, most: float = math.inf) -> Value:
    number = _Scientific(x, least, most)
    return add(_LOG(number.mantissa), number.of_exponent(lambda exponent: exponent * math.log(4)))


def _dividing_by(b: Value) -> Callable[[Value], Value]:
    if protocol := fused("divide"):
        divisor = b.shallow_copy()
        return lambda x: protocol(x, divisor)
    with crypten.no_grad():
        sign = polarity(b)
        number = _Scientific(mul(b, sign))
        signed = mul(_RECIPROCAL(number.mantissa), sign)
    return lambda x: mul(mul(mul(x, number.root_scale), signed), number.root_scale)


def divide(a: Value, b: Value) -> Value:
    """a / b. Dividing by a secret zero gives zero."""
    if not is_secret(b):
        return mul(a, 1 / torch.as_tensor(b, dtype=torch.float64)) if is_secret(a) else a / b
    over_b = _dividing_by(b)
    with crypten.no_grad():
        result = fixed(over_b(a))
    quotient = result.shallow_copy()
    return differentiable(
        result,
        (a, lambda grad: unbroadcast(over_b(grad), a.shape)),
        (b, lambda grad: unbroadcast(neg(over_b(mul(grad, quotient))), b.shape)),
    )


def _sqrt_gradient(grad: Value, x: Value, _: Value) -> Value:
    if not engine.current().exact:
        return mul(grad, scaled_rsqrt(x, 0.5))
    # The root of an x under 1 needs more bits, so it is taken of 256 x.
    _, _, small_x, small_grad = when_negative(sub(x, 1), x, grad)
    return divide(add(grad, mul(small_grad, 15)), mul(_sqrt(add(x, mul(small_x, 255))), 2))


decay = curve(torch.exp, exp_of_negative, lambda _, y: y)
exp = curve(torch.exp, _exp, lambda _, y: y)
# These slopes fall below the resolution where a large gradient still needs their digits.
log = joined(torch.log, _log, lambda grad, x, _: divide(grad, x))
sqrt = joined(torch.sqrt, _sqrt, _sqrt_gradient)
rsqrt = joined(torch.rsqrt, scaled_rsqrt, lambda grad, x, y: divide(mul(grad, mul(y, -0.5)), x))


def whole_quotient(a: Value, b: Value) -> Value:
    """floor(a / b), exactly, for a >= 0 and b > 0 of which at least one is secret."""
    with crypten.no_grad():
        quotient: Value = 0
        for _ in range(2):  # the second pass removes the relative error of the first
            rest = sub(a, mul(quotient, b))
            quotient = add(quotient, floor(add(divide(rest, b), 0.5)))
        return sub(quotient, less(a, mul(quotient, b)))


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent == 0:
        return add(mul(x, 0), 1)
    if exponent < 0:
        return _whole_power(divide(1, x), -exponent)
    return fold(stack([x] * exponent, -1), mul) if exponent > 1 else x


def power(x: Value, exponent: Value) -> Value:
    if not is_secret(x, exponent):
        return torch.pow(x, exponent).to(x.dtype)
    if not is_secret(exponent) and exponent.numel() == 1 and exponent.dim() <= x.dim():
        number = float(exponent)
        if number in (0.5, -0.5):
            return sqrt(x) if number > 0 else rsqrt(x)
        if number.is_integer() and abs(number) <= 16:
            return _whole_power(x, int(number))
    x, exponent = (value if is_secret(value) else value.double() for value in (x, exponent))
    magnitude = exp(mul(log(absolute(x) if is_secret(x) else x.abs().clamp(min=1e-30)), exponent))
    with crypten.no_grad():
        odd = less(0.5, sub(exponent, mul(floor(mul(exponent, 0.5)), 2)))
        negative, positive = less(x, 0), less(0, x)
        vanishes = mul(mul(negation(negative), negation(positive)), less(0, exponent))
        sign = sub(sub(1, mul(mul(negative, odd), 2)), mul(vanishes, 1))
    return mul(magnitude, sign)


def _exponentials(x: Value) -> tuple[Value, Value, Value]:
    """Over the last axis: the maximum, e^(x - maximum), and the sum of those."""
    peak = largest(fixed(x)).unsqueeze(-1)
    terms = exp_of_negative(sub(x, peak))
    return peak, terms, total(terms, [-1])


def _probabilities(terms: Value, sums: Value) -> Value:
    number = _Scientific(sums, least=1, most=terms.shape[-1] + 1)
    return mul(terms, mul(_RECIPROCAL(number.mantissa), number.of_exponent(lambda e: 4.0**-e)))


@unless_fused("softmax")
def _softmax(x: Value) -> Value:
    return _probabilities(*_exponentials(x)[1:])


def softmax(x: Value, axis: int) -> Value:
    if not is_secret(x):
        return torch.softmax(x, axis)
    x = move_axis(x, axis, -1)
    with crypten.no_grad():
        result = _softmax(x)
    y = result.shallow_copy()

    def gradient(grad: Value) -> Value:
        return mul(y, sub(grad, total(mul(grad, y), [-1])))

    return move_axis(differentiable(result, (x, gradient)), -1, axis)


def log_sum_exp(x: Value) -> Value:
    """Over the last axis, which stays with size one."""
    if not is_secret(x):
        return torch.logsumexp(x, -1, keepdim=True)
    if protocol := fused("log_sum_exp"):
        return differentiable(protocol(x), (x, lambda grad: mul(grad, _softmax(x))))
    with crypten.no_grad():
        peak, terms, sums = _exponentials(x)
        result = add(peak, _log(sums, least=1, most=x.shape[-1] + 1))
    return differentiable(result, (x, lambda grad: mul(grad, _probabilities(terms, sums))))

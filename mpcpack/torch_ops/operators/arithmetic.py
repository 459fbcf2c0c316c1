"""Sums, products, quotients, powers, roundings and casts."""

import math
from collections.abc import Callable
from typing import Any

import crypten
import torch
from torch import Tensor

from mpcpack.secret import powers, values
from mpcpack.secret.arithmetic import add, mul, neg, sub
from mpcpack.secret.comparisons import absolute, below, floor, less, negation, polarity
from mpcpack.secret.curves import curve
from mpcpack.secret.layout import summed, unbroadcast
from mpcpack.secret.publics import as_public
from mpcpack.secret.scales import common_bits, lift, reinterpret
from mpcpack.secret.steps import require_within
from mpcpack.secret.values import Value, is_secret
from mpcpack.torch_ops import tracing
from mpcpack.torch_ops.refusals import Refusal
from mpcpack.torch_ops.registry import primitive, rule

_HIGHEST_EXACT_POWER = 64


def _scaled(x: Value, alpha: Any) -> Value:
    return x if alpha == 1 else mul(x, alpha)


@rule("add")
def _either(a: Tensor, b: Any, alpha: Any = 1) -> Tensor:
    is_logical = torch.result_type(a, b) is torch.bool and alpha == 1
    return a.logical_or(torch.as_tensor(b)) if is_logical else NotImplemented


primitive("add")(lambda a, b, alpha=1: add(a, _scaled(b, alpha)))
primitive("sub")(lambda a, b, alpha=1: sub(a, _scaled(b, alpha)))
primitive("rsub")(lambda a, b, alpha=1: sub(b, _scaled(a, alpha)))
primitive("mul")(mul)
primitive("neg")(neg)
primitive("div.Tensor", "div.Scalar")(powers.divide)
primitive("reciprocal")(lambda x: powers.divide(1, x))
primitive("clone", "alias_copy", "lift_fresh_copy")(lambda x: x)
primitive("detach")(lambda x: x.shallow_copy())


def _flat(function: Callable[..., Value]) -> Callable[..., Value]:
    """For a step function, whose gradient torch gives as zero."""

    def evaluate(*operands: Value) -> Value:
        with crypten.no_grad():
            result = function(*operands).shallow_copy()

        def zeros(shape: torch.Size) -> Callable[[Value], Value]:
            return lambda _: lift(torch.zeros(shape))

        return values.differentiable(
            result, *[(x, zeros(x.shape)) for x in operands if is_secret(x)]
        )

    return evaluate


def sign(x: Value) -> Value:
    return sub(1, summed(below(x, [0, 2.0 ** -values.fraction_bits(x)]), 0))


def _floor_quotient(a: Value, b: Value) -> Value:
    a, b = (x if is_secret(x) else torch.as_tensor(x, dtype=torch.float64) for x in (a, b))
    direction = polarity(b) if is_secret(b) else b.sign()
    a, b = mul(a, direction), mul(b, direction)
    negative = less(a, 0) if is_secret(a) else (a < 0).long()
    # For a negative a, floor(a / b) = -1 - floor((-a - one step) / b).
    mirror = sub(1, mul(negative, 2))
    size = sub(mul(a, mirror), mul(negative, 2.0 ** -max(common_bits(a, b), values.precision())))
    return sub(mul(powers.whole_quotient(size, b), mirror), negative)


primitive("sign", "sgn")(_flat(sign))
primitive("floor")(_flat(floor))
primitive("floor_divide")(_flat(_floor_quotient))
primitive("abs")(curve(torch.abs, absolute, lambda x, _: sign(x)))
rule("ceil")(lambda x: -(-x).floor())


@primitive("trunc")
@_flat
def _trunc(x: Value) -> Value:
    if values.is_whole(x):
        return x
    bits = values.fraction_bits(x)
    return floor(add(x, reinterpret(mul(less(x, 0), 2**bits - 1), bits)))


@rule("round")
def _round_half_to_even(x: Tensor, *, decimals: int = 0) -> Tensor:
    if decimals:
        return (x * 10.0**decimals).round() / 10.0**decimals
    nearest = (x + 0.5).floor()
    is_odd = (nearest * 0.5).floor() * 2 < nearest
    return nearest - (is_odd & (nearest - x >= 0.5)).to(x.dtype)


def _sign_of(x: Any) -> Any:
    return x.sign() if torch.is_tensor(x) else (x > 0) - (x < 0)


@rule("div.Tensor_mode", "div.Scalar_mode")
def _rounded_quotient(a: Any, b: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc":
        return abs(a) // abs(b) * (_sign_of(a) * _sign_of(b))
    return a // b if rounding_mode else a / b


rule("__lshift__")(lambda x, bits: x * 2**bits)
rule("__rshift__")(lambda x, bits: x // 2**bits)
rule("remainder")(lambda a, b: a - a // b * b)
rule("fmod")(lambda a, b: a - torch.div(a, b, rounding_mode="trunc") * b)


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent <= 0:
        return _whole_power(powers.divide(1, x), -exponent) if exponent else add(mul(x, 0), 1)
    if exponent == 1:
        return x
    half = _whole_power(x, exponent // 2)
    return mul(mul(half, half), x) if exponent % 2 else mul(half, half)


def _through_logarithms(x: Value, exponent: Value) -> Value:
    size = absolute(x) if is_secret(x) else x.abs().clamp(min=1e-30)
    magnitude = powers.exp(mul(powers.log(size), exponent))
    odd = less(0.5, sub(exponent, mul(floor(mul(exponent, 0.5)), 2)))
    negative, positive = less(x, 0), less(0, x)
    vanishes = mul(mul(negation(negative), negation(positive)), less(0, exponent))
    return mul(magnitude, sub(sub(1, mul(mul(negative, odd), 2)), mul(vanishes, 1)))


@primitive("pow")
def _power(x: Value, exponent: Value) -> Value:
    x, exponent = (v if is_secret(v) else as_public(v).double() for v in (x, exponent))
    if not is_secret(exponent) and exponent.numel() == 1:
        number = float(exponent)
        if number in (0.5, -0.5):
            return powers.sqrt(x) if number > 0 else powers.rsqrt(x)
        if not number.is_integer():
            require_within(x, 0, math.inf, "a fractional power of a negative number")
        elif abs(number) <= _HIGHEST_EXACT_POWER:
            return _whole_power(x, int(number))
    with crypten.no_grad():
        result = _through_logarithms(x, exponent)
    y = result.shallow_copy()

    # The chain rule through exp and log would pass through a larger number than either slope.
    def of_base(grad: Value) -> Value:
        return unbroadcast(mul(mul(grad, exponent), powers.divide(y, x)), x.shape)

    def of_exponent(grad: Value) -> Value:
        size = absolute(x) if is_secret(x) else x.abs().masked_fill(x == 0, 1)
        return unbroadcast(mul(grad, mul(y, powers.log(size))), exponent.shape)

    return values.differentiable(result, (x, of_base), (exponent, of_exponent))


@rule("pow")
def _integer_power(x: Any, exponent: Any) -> Tensor:
    """Squares and multiplies, since exp and log would lose the last digits."""
    if torch.result_type(x, exponent).is_floating_point or not torch.is_tensor(exponent):
        return NotImplemented
    square, result = torch.as_tensor(x).long(), torch.tensor(1)
    for bit in range(6):
        result = result * torch.where(exponent // 2**bit % 2 == 1, square, 1)
        square = torch.where(exponent < 2 << bit, 1, square).square()  # only while it is needed
    return torch.where(((exponent < 0) | (exponent > 63)) & (abs(x) != 1), 0, result)


@rule("_to_copy")
def _cast(x: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    if dtype in (None, x.dtype) or dtype.is_floating_point or x.dtype is torch.bool:
        return x
    if dtype is torch.bool:
        return x != 0
    if dtype.itemsize < 4:
        raise Refusal(f"a secret does not wrap around as {dtype} does. Use long() or bool()")
    return x.trunc() if x.is_floating_point() else x


@rule("copy")
def _copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return torch.as_tensor(source).to(x.dtype).expand(x.shape)


rule("fill")(
    lambda x, value: _copy(x, value) if torch.is_tensor(value) else torch.full_like(x, value)
)
rule("zero")(lambda x: torch.zeros_like(x))
# A secret is always finite: an infinity becomes a large number when it meets one.
rule("isnan", "isinf", "isposinf", "isneginf")(lambda x: torch.zeros_like(x, dtype=torch.bool))
rule("isfinite")(lambda x: torch.ones_like(x, dtype=torch.bool))
rule("nan_to_num")(lambda x, nan=None, posinf=None, neginf=None: x)


@rule("copysign")
def _copysign(x: Tensor, other: Any) -> Tensor:
    other = torch.as_tensor(other)
    return x.abs() * torch.where(other < 0 if tracing.is_secret(other) else other.signbit(), -1, 1)

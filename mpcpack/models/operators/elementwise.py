"""Arithmetic, logic and casts."""

from functools import reduce

import torch
from torch import Tensor

from mpcpack.models.operators import integers
from mpcpack.models.operators.integers import DTYPES, TypeCode
from mpcpack.models.operators.registry import Context, Flag, operator
from mpcpack.secret import curves, powers
from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.comparisons import (
    absolute,
    clamp,
    equal,
    floor,
    less,
    maximum,
    minimum,
    negation,
    select,
    truth,
)
from mpcpack.secret.values import INFINITY, Value, differentiable, is_secret, is_whole

for _name, _function in {
    "Abs": absolute,
    "Add": add,
    "Cos": curves.cos,
    "Equal": equal,
    "Erf": curves.erf,
    "Exp": powers.exp,
    "Floor": floor,
    "Less": less,
    "Log": powers.log,
    "Sin": curves.sin,
    "Sqrt": powers.sqrt,
    "Sub": sub,
    "Greater": lambda a, b: less(b, a),
    "GreaterOrEqual": lambda a, b: negation(less(a, b)) if is_secret(a, b) else a >= b,
    "LessOrEqual": lambda a, b: negation(less(b, a)) if is_secret(a, b) else a <= b,
    "Neg": lambda x: -x,
    "Ceil": lambda x: -floor(-x),
    "Reciprocal": lambda x: powers.divide(1, x),
    "Not": lambda x: negation(truth(x)),
    "And": lambda a, b: mul(truth(a), truth(b)),
    "Or": lambda a, b: negation(mul(negation(truth(a)), negation(truth(b)))),
    "Where": lambda condition, a, b: select(truth(condition), a, b),
    "Sum": lambda *terms: reduce(add, terms),
    "Mean": lambda *terms: mul(reduce(add, terms), 1 / len(terms)),
    "Max": lambda *terms: reduce(maximum, terms),
    "Min": lambda *terms: reduce(minimum, terms),
}.items():
    operator(_name)(_function)  # type: ignore[type-var]


@operator("Mul")
def multiply(a: Value, b: Value, *, context: Context) -> Value:
    product = mul(a, b)
    truncated = all(is_secret(x) and not is_whole(x) for x in (a, b))
    return integers.nearest(product) if truncated and all(context.integers) else product


@operator("Div")
def div(a: Value, b: Value, *, context: Context) -> Value:
    if is_secret(a, b):
        return integers.truncated_quotient(a, b) if all(context.integers) else powers.divide(a, b)
    floating = a.is_floating_point() or b.is_floating_point()
    return torch.div(a, b, rounding_mode=None if floating else "trunc")


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: Flag = 0) -> Value:
    if not is_secret(a, b):
        return torch.fmod(a, b) if fmod else torch.remainder(a, b)
    rest = sub(a, mul(integers.truncated_quotient(a, b), b))
    return rest if fmod else add(rest, mul(less(mul(rest, integers.sign_of(b)), 0), b))


@operator("Pow")
def power(x: Value, exponent: Value, *, context: Context) -> Value:
    if not is_secret(x, exponent):
        widen = exponent.is_floating_point() and not x.is_floating_point()
        return torch.pow(x.double() if widen else x, exponent).to(x.dtype)
    if all(context.integers):
        return integers.integer_power(x, exponent)
    result = powers.power(x, exponent)
    return integers.toward_zero(result, integers.SLACK) if context.integers[0] else result


@operator("Sign")
def sign(x: Value) -> Value:
    return sub(less(0, x), less(x, 0)) if is_secret(x) else x.sign()


@operator("Round")
def round_half_to_even(x: Value) -> Value:
    if not is_secret(x):
        return x.round()
    nearest = floor(add(x, 0.5))
    odd = less(mul(floor(mul(nearest, 0.5)), 2), nearest)
    tie = sub(equal(sub(nearest, x), 0.5), equal(sub(x, nearest), 0.5))
    return sub(nearest, mul(odd, tie))


@operator("Xor")
def exclusive_or(a: Value, b: Value) -> Value:
    a, b = truth(a), truth(b)
    return sub(add(a, b), mul(mul(a, b), 2)) if is_secret(a, b) else a ^ b


@operator("Clip")
def clip(x: Value, low: Value = None, high: Value = None) -> Value:
    if is_secret(x) and not is_secret(low, high):
        low = None if low is None or float(low) <= -INFINITY else float(low)
        high = None if high is None or float(high) >= INFINITY else float(high)
        if low is not None and high is not None and low < high:
            return clamp(x, low, high)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@operator("IsNaN")
def is_nan(x: Value) -> Tensor:
    return torch.zeros(x.shape, dtype=torch.bool) if is_secret(x) else x.isnan()


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Tensor:
    if is_secret(x):
        return torch.zeros(x.shape, dtype=torch.bool)
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@operator("Cast")
def cast(
    x: Value, *, to: TypeCode, saturate: int = 1, round_mode: str = "up", context: Context
) -> Value:
    """`saturate` and `round_mode` apply only to 8-bit floats, which `to` excludes."""
    dtype = DTYPES[to]
    if not is_secret(x):
        return integers.as_type(x, to)
    if dtype is torch.bool:
        return negation(equal(x, 0))
    if dtype.is_floating_point or context.integers[0]:
        return x
    return integers.toward_zero(x)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    """Reached only where the type of `like` could not be inferred; otherwise this is a Cast."""
    return x if is_secret(x) else x.to(torch.float32 if is_secret(like) else like.dtype)


@operator("Identity")
def identity(x: Value, *, detach: Flag = 0, frozen_row: int | None = None) -> Value:
    """The attributes are not ONNX's. They stop the gradient, of all of x or of one row."""
    if detach:
        return x.shallow_copy() if is_secret(x) else x.detach()
    if frozen_row is None or not x.requires_grad:
        return x
    learns = torch.arange(len(x))[:, None] != frozen_row
    if is_secret(x):
        return differentiable(x.shallow_copy(), (x, lambda grad: mul(grad, learns)))
    return torch.where(learns, x, x.detach()) if torch.is_grad_enabled() else x


@operator("If", outputs=None)
def branch(condition: Tensor, *results: Value) -> tuple[Value, ...]:
    """Picks among the outputs of both branches. Only the steps of the taken one have run."""
    half = len(results) // 2
    return results[:half] if condition.item() else results[half:]

"""Integer results, which ONNX cuts toward zero and wraps at the width of their type."""

from typing import Any, Literal

import torch
from torch import Tensor

from mpcpack.models.operators.registry import operator
from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.comparisons import absolute, equal, floor, less, negation, polarity
from mpcpack.secret.layout import narrow, total
from mpcpack.secret.norms import length
from mpcpack.secret.powers import whole_quotient
from mpcpack.secret.values import Value, is_secret, lift

# By ONNX's type codes. Half floats widen to float32, and what torch cannot compute in to int64.
DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    4: torch.int64,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float32,
    11: torch.float64,
    12: torch.int64,
    13: torch.int64,
    16: torch.float32,
}
TypeCode = Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16]

_HALVES = {10: torch.float16, 16: torch.bfloat16}
_UNSIGNED_BITS = {4: 16, 12: 32}
_INT64, _UINT64 = 7, 13
SLACK = 2.0**-8  # a secret that is this close under a whole number counts as that number
_EXPONENT_BITS = 6

# On secrets these leave a fraction or a rounding error. On public values they may leave their type.
_INEXACT = {
    *("Einsum", "Erf", "Gemm", "MatMul", "PRelu", "ReduceLogSum", "ReduceLogSumExp"),
    *("ReduceProd", "ReduceSumSquare", "Shrink"),
}
_GROWING = {
    *("Add", "CumSum", "Mul", "Pow", "ReduceL1", "ReduceSum", "ScatterElements", "ScatterND"),
    "Sub",
}


def finishing(op: str, attributes: dict[str, Any], code: int) -> dict[str, int] | None:
    """The attributes of the `mpcpack::Integer` that must follow a step with an integer result."""
    if op in _INEXACT or attributes.get("mode") in ("linear", "cubic"):
        return {"to": code, "inexact": 1}
    return {"to": code} if op in _GROWING and code != _INT64 else None


@operator("mpcpack::Integer")
def integer(x: Value, *, to: TypeCode, inexact: Literal[0, 1] = 0) -> Value:
    if not is_secret(x):
        return as_type(x, to)
    return toward_zero(x, SLACK) if inexact else x


def as_type(x: Tensor, code: int) -> Tensor:
    dtype = DTYPES[code]
    result = x.to(_HALVES.get(code, dtype)).to(dtype)
    if code == _UINT64 and (result < 0).any():
        raise ValueError("uint64 values of 2^63 and more are not supported")
    return result % 2 ** _UNSIGNED_BITS[code] if code in _UNSIGNED_BITS else result


def toward_zero(x: Value, slack: float = 0) -> Value:
    direction = polarity(x)
    return mul(floor(add(mul(x, direction), slack)), direction)


def nearest(x: Value) -> Value:
    return floor(add(x, 0.5))


def sign_of(x: Value) -> Value:
    """-1 for a negative number, and 1 otherwise."""
    return polarity(x) if is_secret(x) else torch.where(x < 0, -1, 1)


def truncated_quotient(a: Value, b: Value) -> Value:
    if not is_secret(a, b):
        return torch.div(a, b, rounding_mode="trunc")
    sign_a, sign_b = sign_of(a), sign_of(b)
    return mul(whole_quotient(mul(a, sign_a), mul(b, sign_b)), mul(sign_a, sign_b))


def integer_length(rows: Value) -> Value:
    if not is_secret(rows):
        return length(rows.double())
    estimate, whole = nearest(length(rows)), nearest(rows)
    return sub(estimate, less(total(mul(whole, whole), [-1]), mul(estimate, estimate)))


def integer_power(x: Value, exponent: Value) -> Value:
    """Squares and multiplies whole secrets, so that nothing is truncated."""
    x = nearest(x if is_secret(x) else lift(x))
    shifts = 2 ** torch.arange(_EXPONENT_BITS + 1)
    if is_secret(exponent):
        halves = floor(mul(nearest(exponent).unsqueeze(-1), 1 / shifts))
        count = _EXPONENT_BITS
    else:
        halves = exponent.long().unsqueeze(-1) // shifts
        count = max(int((exponent.long() % shifts[-1]).max()).bit_length(), 1)
    half = [narrow(halves, -1, bit, 1).reshape(exponent.shape) for bit in range(len(shifts))]
    result, square = 1, x
    for bit in range(count):
        square = mul(square, square) if bit else square
        is_set = sub(half[bit], mul(half[bit + 1], 2))
        result = mul(result, add(mul(sub(square, 1), is_set), 1))
    # Under a negative or a huge exponent, only the powers of 1 and -1 are integers that fit.
    beyond = negation(equal(half[-1], 0))
    if not is_secret(beyond) and not beyond.any():
        return result
    return mul(result, negation(mul(beyond, negation(equal(absolute(x), 1)))))

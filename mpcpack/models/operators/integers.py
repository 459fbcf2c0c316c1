"""Casts, and integer results, which ONNX cuts toward zero and wraps at the width of their type."""

from typing import Any, Literal

import torch
from torch import Tensor

from mpcpack.models.operators.registry import operator
from mpcpack.secret.arithmetic import add, mul
from mpcpack.secret.comparisons import equal, floor, negation, polarity
from mpcpack.secret.values import Value, is_secret

# By ONNX's type codes. Half floats widen to float32, and what torch cannot compute in to int64.
DTYPES = {
    **dict.fromkeys([1, 10, 16], torch.float32),
    **dict.fromkeys([4, 7, 12, 13], torch.int64),
    2: torch.uint8,
    3: torch.int8,
    5: torch.int16,
    6: torch.int32,
    9: torch.bool,
    11: torch.float64,
}
TypeCode = Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16]

_HALVES = {10: torch.float16, 16: torch.bfloat16}
_UNSIGNED_BITS = {4: 16, 12: 32}
_INT64, _UINT64 = 7, 13
SLACK = 2.0**-8  # a secret that is this close under a whole number counts as that number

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
def integer(x: Value, *, to: TypeCode, inexact: bool = False) -> Value:
    if not is_secret(x):
        return as_type(x, to)
    return toward_zero(x, SLACK) if inexact else x


@operator("Cast")
def cast(x: Value, *, to: TypeCode, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` apply only to 8-bit floats, which `to` excludes."""
    if not is_secret(x):
        return as_type(x, to)
    if DTYPES[to] is torch.bool:
        return negation(equal(x, 0))
    return toward_zero(x) if x.dtype.is_floating_point and not DTYPES[to].is_floating_point else x


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    """Reached only where the type of `like` could not be inferred; otherwise this is a Cast."""
    return x if is_secret(x) else x.to(torch.float32 if is_secret(like) else like.dtype)


def as_type(x: Tensor, code: int) -> Tensor:
    dtype = DTYPES[code]
    result = x.to(_HALVES.get(code, dtype)).to(dtype)
    if code == _UINT64 and (result < 0).any():
        raise ValueError("uint64 values of 2^63 and more are not supported")
    return result % 2 ** _UNSIGNED_BITS[code] if code in _UNSIGNED_BITS else result


def toward_zero(x: Value, slack: float = 0) -> Value:
    direction = polarity(x)
    return mul(floor(add(mul(x, direction), slack)), direction)

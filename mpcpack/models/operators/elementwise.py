"""Arithmetic and logic."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.models.operators import integers
from mpcpack.models.operators.registry import operator, operators
from mpcpack.secret import curves, powers
from mpcpack.secret.arithmetic import add, mul, neg, sub
from mpcpack.secret.comparisons import equal, less, negation, select, truth
from mpcpack.secret.values import Value, differentiable, is_secret

operators(
    Add=add,
    Cos=curves.cos,
    Equal=equal,
    Erf=curves.erf,
    Exp=powers.exp,
    Less=less,
    Log=powers.log,
    Mul=mul,
    Sin=curves.sin,
    Sqrt=powers.sqrt,
    Sub=sub,
    Abs=lambda x: torch.abs(x),
    Ceil=lambda x: torch.ceil(x),
    Floor=lambda x: torch.floor(x),
    Neg=lambda x: neg(x) if is_secret(x) else -x,
    Reciprocal=lambda x: torch.reciprocal(x),
    Round=lambda x: torch.round(x),
    Sign=lambda x: torch.sign(x),
    Greater=lambda a, b: less(b, a),
    GreaterOrEqual=lambda a, b: torch.ge(a, b),
    LessOrEqual=lambda a, b: torch.le(a, b),
    Not=lambda x: negation(truth(x)),
    And=lambda a, b: mul(truth(a), truth(b)),
    Or=lambda a, b: negation(mul(negation(truth(a)), negation(truth(b)))),
    Xor=lambda a, b: torch.ne(a, b),
    Where=lambda condition, a, b: select(truth(condition), a, b),
    Sum=lambda *terms: reduce(add, terms),
    Mean=lambda *terms: powers.divide(reduce(add, terms), len(terms)),
    Max=lambda *terms: reduce(torch.maximum, terms),
    Min=lambda *terms: reduce(torch.minimum, terms),
    IsNaN=lambda x: torch.zeros(x.shape, dtype=torch.bool) if is_secret(x) else x.isnan(),
    Mod=lambda a, b, *, fmod=False: torch.fmod(a, b) if fmod else torch.remainder(a, b),
)


@operator("Div")
def div(a: Value, b: Value) -> Value:
    is_real = a.dtype.is_floating_point or b.dtype.is_floating_point
    return powers.divide(a, b) if is_real else torch.div(a, b, rounding_mode="trunc")


@operator("Pow")
def power(x: Value, exponent: Value) -> Value:
    """The result has the type of the base."""
    is_cut = exponent.dtype.is_floating_point and not x.dtype.is_floating_point
    if not is_secret(x, exponent):
        return torch.pow(x.double() if is_cut else x, exponent).to(x.dtype)
    if not is_secret(exponent) and exponent.dim() <= x.dim() and exponent.numel() == 1:
        exponent = exponent.item() if x.dtype.is_floating_point or exponent >= 0 else exponent
    result = torch.pow(x, exponent)
    return integers.toward_zero(result, integers.SLACK) if is_cut else result


@operator("Clip")
def clip(x: Value, low: Value = None, high: Value = None) -> Value:
    if low is None and high is None:
        return x
    are_numbers = all(torch.is_tensor(bound) and bound.numel() == 1 for bound in (low, high))
    if is_secret(x) and are_numbers and low < high:
        return functional.hardtanh(x, low.item(), high.item())
    return torch.clamp(x, low, high)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    if is_secret(x):
        return torch.zeros(x.shape, dtype=torch.bool)
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@operator("Identity")
def identity(x: Value, *, detach: bool = False, frozen_row: int | None = None) -> Value:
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

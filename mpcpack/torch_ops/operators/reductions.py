"""Sums, extremes, norms and statistics over axes, and running ones along an axis."""

import math
from collections.abc import Callable
from typing import Any

import crypten
import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.compat.autograd.graph import is_recording
from mpcpack.secret import comparisons, powers
from mpcpack.secret.arithmetic import mean, mul, neg, sub
from mpcpack.secret.layout import gather_axes, running_total, total, unsqueeze
from mpcpack.secret.norms import length, mean_square
from mpcpack.secret.values import Value, differentiable
from mpcpack.torch_ops.refusals import NOT_A_NUMBER, Refusal
from mpcpack.torch_ops.registry import axes_of, last, primitive, rule


def _rows(x: Value, dim: Any) -> Value:
    return gather_axes(x, axes_of(x, dim))


def _count(x: Tensor, dim: Any) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dim))


def _casting_first(name: str) -> None:
    @rule(name)
    def cast(x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
        if dtype is None:
            return NotImplemented
        result = getattr(torch.ops.aten, name)(x.to(dtype), *args)
        return result.to(dtype) if dtype is torch.bool else result


for _name in ("cumsum", "mean", "prod", "sum"):
    _casting_first(_name)

primitive("sum")(lambda x, dim=None, keepdim=False: total(x, axes_of(x, dim)))
primitive("mean")(lambda x, dim=None, keepdim=False: mean(x, axes_of(x, dim)))
primitive("prod")(lambda x, dim=None, keepdim=False: comparisons.fold(_rows(x, dim), mul))
primitive("logsumexp")(lambda x, dim, keepdim=False: powers.log_sum_exp(_rows(x, dim)))
primitive("cumsum")(lambda x, dim: running_total(x, dim) if x.dim() else x)


@rule("any")
def _any(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return x.bool() if dim == [] else x.bool().sum(dim) > 0


rule("all")(lambda x, dim=None, keepdim=False: ~_any(~x.bool(), dim))
rule("count_nonzero")(lambda x, dim=None: x.bool().sum(dim))


@primitive("amax", "max.default")
def _amax(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    """As in torch, equal maxima share the gradient."""
    rows = _rows(x, dim)
    with crypten.no_grad():
        result = unsqueeze(comparisons.largest(rows), -1)
    peak = result.shallow_copy()

    def gradient(grad: Value) -> Value:
        winners = comparisons.negation(comparisons.less(rows, peak))
        return mul(powers.divide(grad, total(winners, [-1])), winners)

    return differentiable(result, (rows, gradient))


primitive("amin", "min.default")(lambda x, dim=None, keepdim=False: neg(_amax(neg(x), dim)))
rule("aminmax")(
    lambda x, *, dim=None, keepdim=False: (x.amin(axes_of(x, dim)), x.amax(axes_of(x, dim)))
)


@primitive("argmax")
def _argmax(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    with crypten.no_grad():
        return _max(x, dim)[1]


def first_largest(rows: Value, labels: Tensor) -> tuple[Value, Value]:
    """The maximum over the last axis and the label there, from one tournament."""
    if not is_recording():
        return comparisons.largest_and_label(rows, labels)
    peak, place = comparisons.largest_and_place(rows)
    return peak, total(mul(place, labels), [-1])


@primitive("max.dim")
def _max(x: Value, dim: int | None, keepdim: bool = False) -> tuple[Value, Value]:
    rows = _rows(x, dim)
    return first_largest(rows, torch.arange(rows.shape[-1]))


rule("argmin")(lambda x, dim=None, keepdim=False: (x * -1).argmax(dim))


@rule("min.dim")
def _min(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, indices = (x * -1).max(dim)
    return -values, indices


@rule("linalg_vector_norm")
def _norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    axes = axes_of(x, dim)
    if order == 2:
        return NotImplemented
    if order == 0:
        return (x != 0).sum(axes) + x.sum(axes) * 0
    size = x.abs()
    if order == 1:
        return size.sum(axes)
    peak = size.amax(axes, keepdim=True) if order > 0 else size.amin(axes, keepdim=True)
    if math.isinf(order):
        return peak
    peak = peak.detach()
    ratios = size / peak if order > 0 else torch.where(size > 0, peak / size, 1)
    return ratios.pow(abs(order)).sum(axes, keepdim=True).pow(1 / order) * peak


@primitive("linalg_vector_norm")
def _length(
    x: Value, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    return length(_rows(x, dim))


@rule("renorm")
def _renorm(x: Tensor, order: float, dim: int, maxnorm: float) -> Tensor:
    """Divides, since the factor for a long row would be too small to keep its digits."""
    if maxnorm == 0:
        return x * 0
    others = [axis for axis in range(x.dim()) if axis != dim % x.dim()]
    return x / (torch.linalg.vector_norm(x, order, others, keepdim=True) / maxnorm).clamp(min=1)


@rule("std.correction")
def _std(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    """Through a norm, which squares nothing before it has scaled it."""
    axes = axes_of(x, dim)
    freedom = _count(x, dim) - (1 if correction is None else correction)
    if freedom <= 0:
        return torch.full_like(x.sum(axes), math.nan)
    return torch.linalg.vector_norm(x - x.mean(axes, keepdim=True), dim=axes) * freedom**-0.5


@primitive("var.correction")
def _var(x: Value, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Value:
    rows = _rows(x, dim)
    if (freedom := rows.shape[-1] - (1 if correction is None else correction)) <= 0:
        raise Refusal(NOT_A_NUMBER)
    return mean_square(sub(rows, mean(rows, [-1])), freedom)


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def both(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        return spread(x, dim, correction=correction), x.mean(axes_of(x, dim))

    return both


rule("std_mean.correction")(_with_mean(_std))
rule("var_mean.correction")(_with_mean(torch.var))


@rule("corrcoef")
def _corrcoef(x: Tensor) -> Tensor:
    x = torch.atleast_2d(x) * 1.0
    unit = functional.rms_norm(x - x.mean(1, keepdim=True), x.shape[1:], eps=0)
    return (unit @ unit.T / unit.shape[1]).clamp(-1, 1)


@rule("cov")
def _cov(x: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Tensor:
    x = torch.atleast_2d(x) * 1.0
    # The gradient takes the averages for constants, and so is spared their rounding.
    ones = torch.ones(x.shape[1])
    repeats = 1 if fweights is None else (fweights.detach() * 1.0).mean()
    trust = ones if aweights is None else aweights / aweights.detach().mean()
    weights = trust if fweights is None else trust * fweights / repeats
    whole = weights.sum()
    freedom = whole - correction * (weights * trust).sum() / whole / repeats
    centred = x - x.detach().mean(1, keepdim=True)  # or the quotient's error grows with the mean
    if weights is not ones:
        centred = centred - (centred * weights).sum(1, keepdim=True) / whole
    return (centred * weights) @ centred.T / freedom


def _running(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combines each element with all earlier ones, in logarithmically many steps."""
    x, reach = x.movedim(dim, -1), 1
    while reach < x.shape[-1]:
        x = torch.cat([x[..., :reach], combine(x[..., :-reach], x[..., reach:])], -1)
        reach *= 2
    return x.movedim(-1, dim)


@rule("cumprod")
def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _running(torch.atleast_1d(x).to(dtype or x.dtype), dim, torch.mul)


rule("logcumsumexp")(lambda x, dim: _running(torch.atleast_1d(x), dim, torch.logaddexp))


@rule("cummax")
def _cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    rows = last(x, dim) * 1.0
    pairs = torch.stack([rows, torch.arange(rows.shape[-1]).expand_as(rows)])
    values, indices = _running(pairs, -1, lambda a, b: torch.where(b[:1] < a[:1], a, b))
    return values.movedim(-1, dim), indices.detach().movedim(-1, dim)


@rule("cummin")
def _cummin(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    values, indices = _cummax(x * -1, dim)
    return -values, indices

"""Sums, extremes and norms over axes."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from mpcpack.compat.dtypes import set_dtype
from mpcpack.models.operators.registry import operator, operators
from mpcpack.secret import layout
from mpcpack.secret.arithmetic import dot, mean, sub
from mpcpack.secret.values import Value, is_secret

_sum = partial(layout.total, axes=[-1])


def _real(rows: Value) -> Value:
    """Torch would take a root or a logarithm of public integers in float32, or not at all."""
    return rows if is_secret(rows) or rows.is_floating_point() else rows.double()


def _mean(rows: Value) -> Value:
    if rows.dtype.is_floating_point:
        return mean(rows, [-1])
    return torch.div(torch.sum(rows, -1), rows.shape[-1], rounding_mode="trunc")


def _length(rows: Value) -> Value:
    length = vector_norm(_real(rows), dim=-1)
    if rows.dtype.is_floating_point or not is_secret(rows):
        return length
    whole = torch.round(length)
    return sub(whole, torch.lt(torch.sum(torch.square(rows), -1), torch.square(whole)))


def _of_nothing(result: float, like: Value) -> float:
    """An extreme over no elements, in a type that may have no infinity."""
    if is_secret(like) or like.is_floating_point() or math.isfinite(result):
        return result
    if like.dtype is torch.bool:
        return result > 0
    return torch.iinfo(like.dtype).max if result > 0 else torch.iinfo(like.dtype).min


def _reduce(
    reduce_rows: Callable[[Value], Value],  # over the last axis
    of_nothing: float,
    x: Value,
    given_axes: Tensor | None = None,
    *,
    axes: list[int] | None = None,  # an attribute until opset 18
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Value:
    named = axes or ([] if given_axes is None else given_axes.reshape(-1).tolist())
    if not named and not noop_with_empty_axes:
        named = list(range(x.dim()))
    gone = {axis % x.dim() for axis in named} if x.dim() else set()
    rows = layout.gather_axes(x, list(gone))
    shape = [n for axis, n in enumerate(rows.shape[:-1]) if keepdims or axis not in gone]
    if not rows.shape[-1]:
        dtype = torch.float32 if is_secret(x) else x.dtype
        return torch.full(shape, _of_nothing(of_nothing, x), dtype=dtype)
    if is_secret(x):
        return layout.reshape(reduce_rows(set_dtype(rows, x.dtype)), shape)
    return reduce_rows(rows).reshape(shape).to(x.dtype)


def _place(
    find: Callable[..., Value],
    x: Value,
    *,
    axis: int = 0,
    keepdims: bool = True,
    select_last_index: bool = False,
) -> Value:
    if not select_last_index:
        return find(x, axis, bool(keepdims))
    return sub(x.shape[axis] - 1, find(torch.flip(x, [axis]), axis, bool(keepdims)))


operators(
    ArgMax=partial(_place, torch.argmax),
    ArgMin=partial(_place, torch.argmin),
    ReduceL1=partial(_reduce, lambda rows: _sum(torch.abs(rows)), 0),
    ReduceL2=partial(_reduce, _length, 0),
    ReduceLogSum=partial(_reduce, lambda rows: torch.log(_sum(_real(rows))), -math.inf),
    ReduceLogSumExp=partial(_reduce, lambda rows: torch.logsumexp(_real(rows), -1), -math.inf),
    ReduceMax=partial(_reduce, partial(torch.amax, dim=-1), -math.inf),
    ReduceMean=partial(_reduce, _mean, math.nan),
    ReduceMin=partial(_reduce, partial(torch.amin, dim=-1), math.inf),
    ReduceProd=partial(_reduce, partial(torch.prod, dim=-1), 1),
    ReduceSum=partial(_reduce, _sum, 0),
    ReduceSumSquare=partial(_reduce, lambda rows: dot(rows, rows), 0),
)


@operator("CumSum")
def cumulative_sum(
    x: Value, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    along = int(axis)
    mirror = partial(torch.flip, dims=[along]) if reverse else lambda same: same
    sums = mirror(torch.cumsum(mirror(x), along))
    return sub(sums, x) if exclusive else sums

"""Sums, extremes and norms over axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mpcpack.models.operators.integers import integer_length, truncated_quotient
from mpcpack.models.operators.registry import Context, Flag, Ints, operator
from mpcpack.secret import layout, powers
from mpcpack.secret.arithmetic import dot, mean, mul, sub
from mpcpack.secret.comparisons import absolute, fold, label_of_largest, largest
from mpcpack.secret.norms import length
from mpcpack.secret.values import Value, is_secret

Reducer = Callable[[Value], Value]


def _sum(rows: Value) -> Value:
    return layout.total(rows, [-1])


def _log_sum(rows: Value) -> Value:
    return powers.log(_sum(rows))


def _smallest(rows: Value) -> Value:
    return -largest(-rows) if is_secret(rows) else rows.min(-1).values


def _of_nothing(result: float, like: Value) -> float:
    """An extreme over no elements, in a type that may have no infinity."""
    if is_secret(like) or like.is_floating_point() or math.isfinite(result):
        return result
    if like.dtype is torch.bool:
        return result > 0
    return torch.iinfo(like.dtype).max if result > 0 else torch.iinfo(like.dtype).min


def _integer_mean(rows: Value) -> Value:
    return truncated_quotient(_sum(rows), torch.tensor(rows.shape[-1]))


def _real(reduce_rows: Reducer) -> Reducer:
    """For public integers, of which torch would take a logarithm in float32."""
    return lambda rows: reduce_rows(rows if is_secret(rows) else rows.double())


def _register(
    name: str, of_reals: Reducer, of_nothing: float, of_integers: Reducer | None = None
) -> None:
    @operator(name)
    def reduce(
        x: Value,
        given_axes: Tensor | None = None,
        *,
        axes: Ints = None,  # an attribute until opset 18
        keepdims: Flag = 1,
        noop_with_empty_axes: Flag = 0,
        context: Context,
    ) -> Value:
        reduce_rows = of_integers if of_integers and context.integers[0] else of_reals
        named = axes or ([] if given_axes is None else given_axes.reshape(-1).tolist())
        if not named and not noop_with_empty_axes:
            named = list(range(x.dim()))
        gone = {axis % x.dim() for axis in named} if x.dim() else set()
        rows = layout.gather_axes(x, list(gone))
        shape = [n for axis, n in enumerate(rows.shape[:-1]) if keepdims or axis not in gone]
        result = reduce_rows(rows) if rows.shape[-1] else None
        if result is None:
            dtype = torch.float32 if is_secret(x) else x.dtype
            return torch.full(shape, _of_nothing(of_nothing, x), dtype=dtype)
        return layout.reshape(result if is_secret(x) else result.to(x.dtype), shape)


_register("ReduceSum", _sum, 0)
_register("ReduceMean", lambda rows: mean(rows, [-1]), math.nan, _integer_mean)
_register("ReduceMax", largest, -math.inf)
_register("ReduceMin", _smallest, math.inf)
_register("ReduceProd", lambda rows: fold(rows, mul), 1)
_register("ReduceL1", lambda rows: _sum(absolute(rows)), 0)
_register("ReduceL2", length, 0, integer_length)
_register("ReduceSumSquare", lambda rows: dot(rows, rows), 0)
_register("ReduceLogSum", _log_sum, -math.inf, _real(_log_sum))
_register("ReduceLogSumExp", powers.log_sum_exp, -math.inf, _real(powers.log_sum_exp))


@operator("ArgMax")
def argmax(x: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Value:
    order = torch.arange(x.shape[axis])
    order = order.flip(0) if select_last_index else order
    index = label_of_largest(layout.take(layout.move_axis(x, axis, -1), -1, order), order)
    return index.unsqueeze(axis) if keepdims else index


@operator("ArgMin")
def argmin(x: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Value:
    flipped = -x if is_secret(x) or x.is_floating_point() else ~x
    return argmax(flipped, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


@operator("CumSum")
def cumulative_sum(x: Value, axis: Tensor, *, exclusive: Flag = 0, reverse: Flag = 0) -> Value:
    along = int(axis)
    sums = x.flip([along]).cumsum(along).flip([along]) if reverse else x.cumsum(along)
    return sub(sums, x) if exclusive else sums

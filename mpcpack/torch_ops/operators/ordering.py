"""Sorting, order statistics and searches. Equal values keep their order."""

from typing import Any

import torch
from torch import Tensor

from mpcpack.secret.layout import move_axis, reshape
from mpcpack.secret.sorting import sort
from mpcpack.secret.values import Value
from mpcpack.torch_ops.plans import Result
from mpcpack.torch_ops.refusals import Refusal
from mpcpack.torch_ops.registry import guard, last, primitive, rule

_PAIRS_PER_VALUE = 500  # beyond this, sorting is much less work than comparing all pairs


@primitive("sort")
def _sort(
    x: Value,
    dim: int = -1,
    descending: bool = False,
    *,
    stable: bool | None = None,
    results: list[Result | None],
) -> list[Value]:
    rows = move_axis(x, dim, -1) if x.dim() else reshape(x, [1])
    parts = sort(rows, descending, indices=results[1] is not None)
    return [move_axis(part, -1, dim) for part in parts]


def _ranked(x: Tensor, dim: int, start: int, count: int, descending: bool = False) -> list[Tensor]:
    return [part.narrow(dim, start, count) for part in torch.atleast_1d(x).sort(dim, descending)]


@rule("topk")
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _ranked(x, dim, 0, k, largest)


rule("kthvalue")(lambda x, k, dim=-1, keepdim=False: _ranked(x, dim, k - 1, 1))


@rule("median.dim", "nanmedian.dim")
def _median(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return _ranked(x, dim, (last(x, dim).shape[-1] - 1) // 2, 1)


rule("median.default", "nanmedian.default")(lambda x: _median(x.flatten(), 0)[0])


@rule("quantile", "nanquantile")
def _quantile(
    x: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    ordered = (x.flatten() if dim is None else last(x, dim)).sort().values.movedim(-1, 0)
    rank = torch.as_tensor(q, dtype=x.dtype).reshape(-1) * (len(ordered) - 1)
    if single := {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}.get(
        interpolation
    ):
        return ordered[single(rank).long()]
    low, high = ordered[rank.floor().long()], ordered[rank.ceil().long()]
    weight = (rank - rank.floor()).reshape(-1, *[1] * (low.dim() - 1))
    return low + (high - low) * (0.5 if interpolation == "midpoint" else weight)


def _sorting_pays(count: int, size: int) -> bool:
    return count * size > _PAIRS_PER_VALUE * (count + size)


@rule("searchsorted")
def _searchsorted(
    bounds: Tensor,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Counts the bounds under each value, for which their order does not matter."""
    x, size, right = torch.as_tensor(x), bounds.shape[-1], right or side == "right"
    x = x.reshape(*bounds.shape[:-1], -1)
    if not _sorting_pays(count := x.shape[-1], size):
        x, bounds = x.unsqueeze(-1), bounds.unsqueeze(-2)
        return (bounds <= x if right else bounds < x).sum(-1)
    order = torch.cat([bounds, x] if right else [x, bounds], -1).argsort(stable=True)
    under = (order < size if right else order >= count).cumsum(-1)
    return torch.zeros_like(under).scatter_add(-1, order, under).narrow(-1, size * right, count)


@rule("bucketize")
def _bucketize(x: Any, bounds: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return _searchsorted(bounds, x, right=right)


@guard("histc")
def _needs_a_range(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> None:
    if low == high:
        raise Refusal("its bins would follow the secret's extremes. Give `min` and `max`")


@rule("histc")
def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    edges = torch.linspace(low, high, bins + 1, dtype=torch.float64)[:-1]
    return torch.cat([(x.reshape(-1, 1) < edges).sum(0), (x <= high).sum()[None]]).diff()


@rule("isin")
def _isin(x: Any, wanted: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    x, wanted = torch.as_tensor(x), torch.as_tensor(wanted)
    if invert:
        return ~torch.isin(x, wanted)
    if not _sorting_pays(x.numel(), wanted.numel()):
        return (x.unsqueeze(-1) == wanted.reshape(-1)).any(-1)
    wanted = wanted.reshape(-1).sort().values
    return wanted.index_select(0, torch.searchsorted(wanted[:-1], x.reshape(-1))) == x.reshape(-1)

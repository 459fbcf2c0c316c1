"""Selecting and writing elements. A secret index becomes a one-hot code, and is never opened."""

import math
from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.secret import layout
from mpcpack.secret.arithmetic import add, mul
from mpcpack.secret.comparisons import maximum, minimum, one_hot
from mpcpack.secret.indexing import gather, gather_elements, scatter
from mpcpack.secret.values import Value, is_secret
from mpcpack.torch_ops import refusals, tracing
from mpcpack.torch_ops.plans import as_secret, join
from mpcpack.torch_ops.refusals import Refusal
from mpcpack.torch_ops.registry import STAND_INS, guard, primitive, rule

aten = torch.ops.aten
Indices = Sequence[Tensor | None]

primitive("cat")(join)


def _moving(op: Any) -> Callable[..., Value]:
    """Torch's own operator on the elements' positions says where each one goes."""
    return lambda x, *args, **kwargs: layout.rearrange(x, lambda at: op(at, *args, **kwargs))


for _name in ("flip", "index", "repeat", "roll"):
    primitive(_name)(_moving(getattr(aten, _name)))


@primitive("index_select")
def _index_select(x: Value, dim: int, index: Value) -> Value:
    if is_secret(index):
        return gather(x if x.dim() else x.reshape(1), index.reshape(-1), axis=dim)
    return _moving(aten.index_select)(x, dim, index)


@primitive("gather")
def _gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if is_secret(index):
        x, index = (value if value.dim() else value.reshape(1) for value in (x, index))
        return gather_elements(x, index, axis=dim)
    return _moving(aten.gather)(x, dim, index)


rule("take")(lambda x, index: x.reshape(-1)[index])


@rule("embedding")
def _embedding(
    table: Tensor,
    ids: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if scale_grad_by_freq:
        uses = functional.one_hot(ids.reshape(-1).long(), len(table)).sum(0).clamp(min=1)
        table = table.detach() + (table - table.detach()) / uses[:, None]
    if padding_idx >= 0:
        table = torch.where(
            (torch.arange(len(table)) == padding_idx)[:, None], table.detach(), table
        )
    return table.index_select(0, ids.reshape(-1))


@guard("one_hot")
def _needs_classes(index: Tensor, num_classes: int = -1) -> None:
    if num_classes < 0:
        raise Refusal(refusals.COUNTS)


primitive("one_hot")(one_hot)


@guard("masked_select")
def _needs_a_public_mask(x: Tensor, mask: Tensor, *, out: Tensor | None = None) -> None:
    _needs_public_masks(x, [mask])


@rule("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x[mask]


@guard("repeat_interleave.Tensor")
def _needs_output_size(repeats: Tensor, *, output_size: int | None = None) -> None:
    if output_size is None:
        raise Refusal(refusals.REPEATS)
    if len(repeats):  # torch checks that the dummy's counts add up
        repeats.fill_(output_size // len(repeats))[:1].add_(output_size % len(repeats))


@rule("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: int) -> Tensor:
    return torch.searchsorted(repeats.cumsum(0), torch.arange(output_size), right=True)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@guard("index", "_unsafe_index")
def _needs_public_masks(x: Tensor, indices: Indices) -> None:
    if any(index is not None and index.is_floating_point() for index in indices):
        return  # torch rejects that, and the next guess at the dtypes may name no mask
    axis = 0
    for index in indices:
        if index is not None and tracing.is_secret(index):
            if _is_mask(index):
                raise Refusal(refusals.SELECTION)
            fits = index.dim() > 0 and index.shape == x.shape[axis : axis + index.dim()]
            if fits and tracing.may_be_mask(index):
                raise Refusal(refusals.MASK_OR_INDEX)
        axis += index.dim() if index is not None and _is_mask(index) else 1


def _as_choice(x: Tensor, indices: Indices, values: Tensor) -> tuple[Tensor, Tensor] | None:
    """The condition and value for `where`, if one mask gives all its places the same value."""
    *skipped, mask = indices
    if mask is None or not _is_mask(mask) or any(index is not None for index in skipped):
        return None
    trailing = x.dim() - len(skipped) - mask.dim()
    leading = max(values.dim() - trailing, 0)
    if any(size != 1 for size in values.shape[:leading]):
        return None
    return mask[(..., *[None] * trailing)], values.reshape(values.shape[leading:])


@guard("index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put")
def _needs_one_value(x: Tensor, indices: Indices, values: Tensor, *_: Any) -> None:
    if _as_choice(x, indices, values) is None:
        _needs_public_masks(x, indices)


def _axes_taken(items: Sequence[Any]) -> int:
    masks = [item.dim() - 1 for item in items if torch.is_tensor(item) and _is_mask(item)]
    return sum(masks) + sum(type(item) not in (bool, EllipsisType, NoneType) for item in items)


def _secret_scalar(x: Tensor, index: Any) -> tuple[int, Tensor, tuple[Any, ...]] | None:
    """Torch reads an index with no axes as a Python int. Its axis, itself, and the other items."""
    items = index if isinstance(index, tuple) else (index,)
    for place, item in enumerate(items):
        if torch.is_tensor(item) and not item.dim() and tracing.is_secret(item):
            from_end = any(earlier is ... for earlier in items[:place])
            axis = x.dim() - _axes_taken(items[place:]) if from_end else _axes_taken(items[:place])
            if not _is_mask(item) and 0 <= axis < x.dim():
                return axis, item[None], (*items[:place], 0, *items[place + 1 :])
    return None


def _get_item(x: Tensor, index: Any) -> Tensor:
    if found := _secret_scalar(x, index):
        axis, place, rest = found
        return _get_item(x.index_select(axis, place), rest)
    return x[index]


def _set_item(x: Tensor, index: Any, value: Any) -> None:
    if found := _secret_scalar(x, index):
        axis, place, rest = found
        _set_item(part := x.index_select(axis, place), rest, value)
        x.index_copy_(axis, place, part)
    else:
        x[index] = value


STAND_INS[Tensor.__getitem__] = _get_item
STAND_INS[Tensor.__setitem__] = _set_item


class _Advanced:
    """Advanced indexing of x, as a choice among the rows of a matrix."""

    def __init__(self, x: Tensor, indices: Indices) -> None:
        plain: list[Tensor | None] = []
        for index in indices:
            plain += index.nonzero(as_tuple=True) if _is_mask(index) else [index]  # type: ignore[union-attr]
        axes = [axis for axis, index in enumerate(plain) if index is not None]
        self.moved = x.movedim(axes, list(range(len(axes))))
        self.rest = self.moved.shape[len(axes) :]
        self.rows: Any = 0
        for axis in axes:
            size, index = x.shape[axis], plain[axis]
            wraps = len(axes) > 1 or not tracing.is_secret(index)  # a secret one-hot code wraps
            self.rows = self.rows * size + (index + (index < 0) * size if wraps else index)  # type: ignore[operator]
        # The index's axes take the place of those indexed if these adjoin, and otherwise lead.
        start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self.leading = list(range(self.rows.dim()))
        self.placed = [start + axis for axis in self.leading]

    def matrix(self) -> Tensor:
        return self.moved.reshape(-1, math.prod(self.rest))


@rule("index.Tensor", "_unsafe_index")
def _index(x: Tensor, indices: Indices) -> Tensor:
    if not tracing.is_secret(indices):
        return NotImplemented
    choice = _Advanced(x, indices)
    found = choice.matrix().index_select(0, choice.rows.reshape(-1))
    return found.reshape((*choice.rows.shape, *choice.rest)).movedim(choice.leading, choice.placed)


@rule("index_put", "_unsafe_index_put")
def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    reduce = "sum" if accumulate else None
    if not tracing.is_secret(indices):
        places = aten.index(layout.positions(x.shape), indices)
        return _scattered(
            x.reshape(-1), 0, places.reshape(-1), _filling(values, places.shape).reshape(-1), reduce
        )
    if masked := _as_choice(x, indices, values):
        mask, values = masked
        return torch.where(mask, x + values if accumulate else values, x)
    choice = _Advanced(x, indices)
    shape = (
        torch.empty((*choice.rows.shape, *choice.rest)).movedim(choice.leading, choice.placed).shape
    )
    updates = (
        _filling(values, shape)
        .movedim(choice.placed, choice.leading)
        .reshape(choice.rows.numel(), -1)
    )
    result = x.clone()
    written = _along(choice.matrix(), 0, choice.rows.reshape(-1), updates, reduce)
    _Advanced(result, indices).moved.copy_(written.reshape(choice.moved.shape))
    return result


def _filling(values: Tensor, shape: torch.Size) -> Tensor:
    return values.reshape(values.shape[max(values.dim() - len(shape), 0) :]).expand(shape)


_COMBINE = {"prod": mul, "amax": maximum, "amin": minimum, None: lambda _, new: new}
_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "amax": -(2**31 - 1), "amin": 2**31 - 1}


@primitive("scatter.src", "scatter_reduce")
def _at_public_index(
    x: Value, dim: int, index: Tensor, source: Value, reduce: str | None = None
) -> Value:
    targets = layout.positions(x.shape).gather(dim, index).reshape(-1)
    x, source = as_secret(x).reshape(-1), source.reshape(-1)
    if reduce == "sum":
        return add(x, layout.spread(source, 0, targets, len(x)))
    return scatter(x, targets, source, _COMBINE[reduce])


def _at_secret_index(x: Tensor, index: Tensor, source: Tensor, reduce: str | None) -> Tensor:
    """Along the last axis. An index with only that axis serves every row."""
    hot = functional.one_hot(index.long(), x.shape[-1])
    if reduce in (None, "sum"):
        if reduce is None:  # as in torch, the last write to a place stays
            hot = hot * (hot.flip(-2).cumsum(-2).flip(-2) < 2)
            x = x * (1 - hot.sum(-2))
        source = source.long() if source.dtype is torch.bool else source
        return x + (source.unsqueeze(-2) @ hot.to(source.dtype)).squeeze(-2)
    spread = torch.where(hot > 0, source.unsqueeze(-1), _NEUTRAL[reduce])
    return getattr(torch.cat([x.unsqueeze(-2), spread], -2), reduce)(-2)


def _scattered(
    x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None, include_self: bool = True
) -> Tensor:
    """`index` has the source's shape, or only the axis `dim`."""
    x, index = torch.atleast_1d(x, index)
    is_shared = index.dim() < x.dim()
    shape = [len(index) if axis == dim % x.dim() else n for axis, n in enumerate(x.shape)]
    shape = shape if is_shared else list(index.shape)
    if not index.numel():
        return x
    if torch.is_tensor(source) and source.dim():
        source = source[tuple(map(slice, shape))]
    else:
        source = x.new_empty(shape).fill_(source)
    if not include_self:
        x = _scattered(x, dim, index, _NEUTRAL[reduce], None)  # type: ignore[index]
    if reduce == "mean":
        counts = _scattered(torch.ones_like(x), dim, index, 1, "sum", include_self)
        sums = _scattered(x, dim, index, source, "sum")
        return sums / counts if x.is_floating_point() else sums // counts
    if not tracing.is_secret(index):
        if is_shared:
            index = index.expand(source.movedim(dim, -1).shape).movedim(-1, dim)
        index = index.long()
        return (
            x.scatter_reduce(dim, index, source, reduce)
            if reduce
            else x.scatter(dim, index, source)
        )
    result = x.clone()
    region = result[tuple(slice(None if a == dim % x.dim() else n) for a, n in enumerate(shape))]
    region, source = region.movedim(dim, -1), source.movedim(dim, -1)
    region.copy_(
        _at_secret_index(region, index if is_shared else index.movedim(dim, -1), source, reduce)
    )
    return result


def _along(
    x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None, include_self: bool = True
) -> Tensor:
    return _scattered(x, dim, index.reshape(-1), source, reduce, include_self)


def _is_primitive(index: Tensor, source: Any, reduce: str | None, include_self: bool) -> bool:
    is_whole_source = torch.is_tensor(source) and source.shape == index.shape and index.numel() > 0
    return is_whole_source and include_self and reduce != "mean" and not tracing.is_secret(index)


@rule("scatter_reduce")
def _scatter_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Any,
    reduce: str | None,
    *,
    include_self: bool = True,
) -> Tensor:
    if _is_primitive(index, source, reduce, include_self):
        return NotImplemented
    return _scattered(x, dim, index, source, reduce, include_self)


@rule("scatter")
def _scatter(
    x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None
) -> Tensor:
    if reduce:
        return _scattered(x, dim, index, source, {"add": "sum", "multiply": "prod"}[reduce])
    return _scatter_reduce(x, dim, index, source, None)


rule("scatter_add")(lambda x, dim, index, source: _scattered(x, dim, index, source, "sum"))
rule("index_copy")(lambda x, dim, index, source: _along(x, dim, index, source, None))


@rule("index_fill")
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    if not tracing.is_secret(index):
        index = torch.arange(torch.atleast_1d(x).shape[dim])[index]
    return _along(x, dim, index, value, None)


@rule("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    return _along(x, dim, index, source if alpha == 1 else source * alpha, "sum")


@rule("index_reduce")
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    return _along(x, dim, index, source, reduce, include_self)


@rule("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate)


@rule("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = (part.reshape(-1) for part in torch.broadcast_tensors(x, mask))
    return torch.where(mask, source.reshape(-1)[mask.cumsum(0) - 1], x) if source.numel() else x


def _writing_to(view: Any) -> Callable[..., Tensor]:
    def written(x: Tensor, source: Tensor, *args: Any) -> Tensor:
        result = x.clone()
        view(result, *args).copy_(source)
        return result

    return written


for _name in ("diagonal", "select", "slice"):
    rule(f"{_name}_scatter")(_writing_to(getattr(aten, _name)))

"""Selecting and writing elements. A secret index is never opened."""

import math
from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.secret import indexing, layout
from mpcpack.secret.arithmetic import add, mul
from mpcpack.secret.comparisons import maximum, minimum, one_hot
from mpcpack.secret.indexing import add_up, from_start, gather, gather_elements, pick, scatter
from mpcpack.secret.steps import require_within
from mpcpack.secret.values import Value, is_secret
from mpcpack.torch_ops import refusals, tracing
from mpcpack.torch_ops.plans import as_secret
from mpcpack.torch_ops.refusals import Refusal
from mpcpack.torch_ops.registry import STAND_INS, guard, primitive, rule

aten = torch.ops.aten
Indices = Sequence[Tensor | None]

primitive("cat")(lambda parts, dim=0: layout.concat(parts, dim))


def _moving(op: Any) -> Callable[..., Value]:
    """Torch's own operator on the elements' positions says where each one goes."""
    return lambda x, *args, **kwargs: layout.rearrange(x, lambda at: op(at, *args, **kwargs))


for _name in ("flip", "index", "repeat", "roll"):
    primitive(_name)(_moving(getattr(aten, _name)))


def _with_an_axis(x: Value) -> Value:
    return x if x.dim() else layout.reshape(x, [1])


@primitive("index_select")
def _index_select(x: Value, dim: int, index: Value) -> Value:
    if is_secret(index):
        return gather(_with_an_axis(x), index, axis=dim, from_end=False)
    return _moving(aten.index_select)(x, dim, index)


@primitive("gather")
def _gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if is_secret(index):
        return gather_elements(_with_an_axis(x), _with_an_axis(index), axis=dim, from_end=False)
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
        uses = _along(torch.zeros(len(table), dtype=torch.long), 0, ids, 1, "sum").clamp(min=1)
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


@primitive("one_hot")
def _one_hot(index: Value, num_classes: int) -> Value:
    require_within(index, 0, num_classes - 1, "an index")
    return one_hot(index, num_classes)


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


def _from_start(index: Tensor, size: int) -> Tensor:
    if tracing.is_secret(index):
        return tracing.through(from_start, index, size)
    return torch.arange(size)[index]


def _secret_scalar(x: Tensor, index: Any) -> tuple[int, Tensor, tuple[Any, ...]] | None:
    """Torch reads an index with no axes as a Python int. Its axis, itself, and the other items."""
    items = index if isinstance(index, tuple) else (index,)
    for place, item in enumerate(items):
        if torch.is_tensor(item) and not item.dim() and tracing.is_secret(item):
            from_end = any(earlier is ... for earlier in items[:place])
            axis = x.dim() - _axes_taken(items[place:]) if from_end else _axes_taken(items[:place])
            if not _is_mask(item) and 0 <= axis < x.dim():
                others = (*items[:place], 0, *items[place + 1 :])
                return axis, _from_start(item[None], x.shape[axis]), others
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
    """Advanced indexing of x, with the indexed axes moved to the front, the public ones first."""

    def __init__(self, x: Tensor, indices: Indices) -> None:
        plain: list[Tensor | None] = []
        for index in indices:
            plain += index.nonzero(as_tuple=True) if _is_mask(index) else [index]  # type: ignore[union-attr]
        given = {axis: index for axis, index in enumerate(plain) if index is not None}
        axes = sorted(given, key=lambda axis: tracing.is_secret(given[axis]))
        self.indices = [given[axis] for axis in axes]
        self.moved = x.movedim(axes, list(range(len(axes))))
        self.sizes, self.rest = self.moved.shape[: len(axes)], self.moved.shape[len(axes) :]
        self.shape = torch.broadcast_tensors(*self.indices)[0].shape
        # The index's axes take the place of those indexed if these adjoin, and otherwise lead.
        start = min(axes) if max(axes) - min(axes) < len(axes) else 0
        self.leading = list(range(len(self.shape)))
        self.placed = [start + axis for axis in self.leading]

    def matrix(self) -> Tensor:
        return self.moved.reshape(-1, math.prod(self.rest))

    def rows(self) -> Tensor:
        """The indices as one, into the matrix."""
        rows: Any = 0
        for size, index in zip(self.sizes, self.indices, strict=True):
            rows = rows * size + _from_start(index, size)
        return rows.reshape(-1)

    def axis_by_axis(self) -> Tensor:
        flat = [index.expand(self.shape).reshape(-1) for index in self.indices]
        public = tuple(index for index in flat if not tracing.is_secret(index))
        found = self.moved[public] if public else self.moved[None]
        for size, index in list(zip(self.sizes, flat, strict=True))[len(public) :]:
            table = found.reshape(len(found), size, -1)
            shape = len(index), table.shape[2]
            found = tracing.through(pick, table, index.reshape(len(table), -1), True, shape=shape)
        return found

    def is_cheaper_flat(self) -> bool:
        """Taking the first axis gives every index a copy of the others, which may be long."""
        count, width = self.shape.numel(), math.prod(self.rest)
        copies = count * math.prod(self.sizes[1:]) * width
        if tracing.is_secret(self.indices[0]):
            copies += min(
                indexing.costs(1, count, self.sizes[0], math.prod(self.sizes[1:]) * width)
            )
        return min(indexing.costs(1, count, math.prod(self.sizes), width)) < copies


@rule("index.Tensor", "_unsafe_index")
def _index(x: Tensor, indices: Indices) -> Tensor:
    if not tracing.is_secret(indices):
        return NotImplemented
    choice = _Advanced(x, indices)
    if len(choice.indices) > 1 and choice.is_cheaper_flat():
        found = choice.matrix().index_select(0, choice.rows())
    else:
        found = choice.axis_by_axis()
    return found.reshape((*choice.shape, *choice.rest)).movedim(choice.leading, choice.placed)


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
    shape = torch.empty((*choice.shape, *choice.rest)).movedim(choice.leading, choice.placed).shape
    updates = _filling(values, shape).movedim(choice.placed, choice.leading)
    result, rows = x.clone(), choice.rows()
    written = _along(choice.matrix(), 0, rows, updates.reshape(len(rows), -1), reduce)
    _Advanced(result, indices).moved.copy_(written.reshape(choice.moved.shape))
    return result


def _filling(values: Tensor, shape: torch.Size) -> Tensor:
    return values.reshape(values.shape[max(values.dim() - len(shape), 0) :]).expand(shape)


_COMBINE = {"prod": mul, "amax": maximum, "amin": minimum, None: lambda _, new: new}
_PAIRWISE = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}


def _neutral(x: Tensor, reduce: str | None) -> Tensor | int:
    """What leaves x as it is, and takes none of its gradient."""
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    return x.detach() + (-1 if reduce == "amax" else 1) if x.is_floating_point() else x


@primitive("scatter.src", "scatter_reduce")
def _at_public_index(
    x: Value, dim: int, index: Tensor, source: Value, reduce: str | None = None
) -> Value:
    targets = layout.positions(x.shape).gather(dim, index).reshape(-1)
    x, source = layout.reshape(as_secret(x), [-1]), layout.reshape(source, [-1])
    if reduce == "sum":
        return add(x, layout.spread(source, 0, targets, len(x)))
    return scatter(x, targets, source, _COMBINE[reduce])


def _at_secret_index(x: Tensor, index: Tensor, source: Tensor, reduce: str | None) -> Tensor:
    """With the axes [batch, row, column]. The index has the first two."""
    batch, size, width = x.shape
    source = source.long() if source.dtype is torch.bool else source
    if reduce == "sum":
        return x + _sums(source, index, size)
    as_codes, by_sorting = indexing.costs(batch, index.shape[1], size, width)
    # Every element of the codes is compared here, and sorting is done several times.
    if as_codes * (width if reduce else 1) > by_sorting:
        return _by_runs(x, index, source, reduce)
    hot = functional.one_hot(index, size)
    if reduce is None:  # as in torch, the last write to a place stays
        hot = hot * (hot.flip(1).cumsum(1).flip(1) < 2)
        return x * (1 - hot.sum(1)[..., None]) + hot.mT.to(source.dtype) @ source
    spread = torch.where(hot[..., None] > 0, source[:, :, None], _neutral(x[:, None], reduce))
    return getattr(torch.cat([x[:, None], spread], 1), reduce)(1)


def _sums(source: Tensor, index: Tensor, size: int) -> Tensor:
    shape = len(source), size, source.shape[2]
    return tracing.through(add_up, source, index, size, shape=shape)


def _by_runs(x: Tensor, index: Tensor, source: Tensor, reduce: str | None) -> Tensor:
    """Sorts the writes by place. The last one of each place then stands for them all."""
    index, order = index.sort(stable=True)
    source = tracing.through(pick, source, order, False)
    for power in range((index.shape[1] - 1).bit_length() if reduce else 0):
        earlier, later = source[:, : -(2**power)], source[:, 2**power :]
        is_apart = (index[:, : -(2**power)] < index[:, 2**power :])[..., None]
        joined = torch.where(is_apart, later, _PAIRWISE[reduce](earlier, later))  # type: ignore[index]
        source = torch.cat([source[:, : 2**power], joined], 1)
    is_last = functional.pad(index[:, :-1] < index[:, 1:], (0, 1), value=1)[..., None]
    sums = _sums(torch.cat([source * is_last, is_last], -1), index, x.shape[1])
    new = _PAIRWISE[reduce](x, sums[..., :-1]) if reduce else sums[..., :-1]
    return torch.where(sums[..., -1:] > 0, new, x)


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
        x = _scattered(x, dim, index, _neutral(source, reduce), None)
    if reduce == "mean":
        counts = _scattered(torch.ones_like(x), dim, index, 1, "sum", include_self)
        sums = _scattered(x, dim, index, source, "sum")
        return sums / counts if x.is_floating_point() else sums // counts
    if not tracing.is_secret(index):
        if is_shared:
            index = index.expand(source.movedim(dim, -1).shape).movedim(-1, dim)
        where = dim, index.long(), source
        return x.scatter_reduce(*where, reduce) if reduce else x.scatter(*where)
    result = x.clone()
    region = result[tuple(slice(None if a == dim % x.dim() else n) for a, n in enumerate(shape))]
    # One index for every row of the other axes makes those columns; otherwise they are a batch.
    region, source, index = (
        each.movedim(dim % each.dim(), 0 if is_shared else -1) for each in (region, source, index)
    )
    index = index.long().reshape(-1, index.shape[-1])
    width = source.numel() // index.numel()
    table, source = (each.reshape(len(index), -1, width) for each in (region, source))
    region.copy_(_at_secret_index(table, index, source, reduce).reshape(region.shape))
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
    return _along(x, dim, _from_start(index, torch.atleast_1d(x).shape[dim]), value, None)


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

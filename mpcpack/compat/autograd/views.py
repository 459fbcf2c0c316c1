"""Which tensors share memory, and how a write to one of them changes the others' gradients.

A view knows its *owner*, whose memory it lies in, and an owner knows its living views. A view also
has a *base*, whose history it shares: the owner, unless `detach` lies between them. A write gives
the base a new node, and each of its views becomes a selection from that.

A leaf that requires a gradient and a module's parameter stay leaves: a write only sets values.
"""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from crypten import CrypTensor

from mpcpack.compat.autograd import parameters
from mpcpack.compat.autograd.graph import attach, is_computed, locally, memory_of, needs_gradient

Layout = tuple[torch.Size, tuple[int, ...], int]

LINKS = ("_owner", "_base", "_views", "_origin")  # attributes that no copy of a tensor has


def overlap(first: CrypTensor, second: CrypTensor) -> bool:
    return memory_of(first).untyped_storage() is memory_of(second).untyped_storage()


def _linked(tensor: CrypTensor, name: str) -> CrypTensor:
    other = vars(tensor).get(name)
    return other if other is not None and overlap(other, tensor) else tensor


def owner_of(tensor: CrypTensor) -> CrypTensor:
    return _linked(tensor, "_owner")


def base_of(tensor: CrypTensor) -> CrypTensor:
    return _linked(tensor, "_base")


def aliases_of(tensor: CrypTensor) -> list[CrypTensor]:
    """All living tensors in its memory, the owner first."""
    owner = owner_of(tensor)
    return [
        owner,
        *(view for view in vars(owner).get("_views", {}).values() if overlap(view, owner)),
    ]


def link(tensor: CrypTensor, result: CrypTensor, *, detached: bool = False) -> CrypTensor:
    """Notes that a result is a view of the tensor, if it is one."""
    if overlap(result, tensor):
        result._owner = owner = owner_of(tensor)
        result._base = None if detached else base_of(tensor)
        if "_views" not in vars(owner):
            owner._views = WeakValueDictionary()
        owner._views[id(result)] = result
    return result


def positions(shape: Sequence[int], device: Any = None) -> torch.Tensor:
    return torch.arange(math.prod(shape), device=device).view(tuple(shape))


def _added_at(values: torch.Tensor, places: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    sums = values.new_zeros(math.prod(shape) + 1)
    sums.index_add_(0, places.reshape(-1).to(values.device) % len(sums), values.reshape(-1))
    return sums[:-1].reshape(tuple(shape))


def sent_back(gradient: CrypTensor, origins: torch.Tensor, shape: Sequence[int]) -> CrypTensor:
    """Adds each element of the gradient into the position that it came from, unless that is -1."""
    return locally("spread", _added_at, gradient, origins, shape)


def _layout(tensor: CrypTensor) -> Layout:
    memory = memory_of(tensor)
    return memory.size(), memory.stride(), int(memory.storage_offset())


def _traced(write: Layout, index: Any, shape: torch.Size, read: Layout) -> torch.Tensor:
    """What `read` finds after the positions of `shape` were written to `write[index]`, or -1."""
    ends = [
        offset + sum(max(side - 1, 0) * step for side, step in zip(size, stride, strict=True))
        for size, stride, offset in (write, read)
    ]
    memory = torch.full((max(ends) + 1,), -1)
    memory.as_strided(*write)[index] = positions(shape)
    return memory.as_strided(*read)


def _select_from(base: CrypTensor, view: CrypTensor) -> None:
    whole, part = _layout(base), _layout(view)

    def gradient(grad: CrypTensor) -> CrypTensor:
        return sent_back(grad, _traced(whole, ..., whole[0], part), whole[0])

    attach(view, "a view", (base, gradient))


def record_write(target: CrypTensor, index: Any, value: Any) -> None:
    """Records that `target[index] = value` has happened."""
    base = base_of(target)
    if not (base.requires_grad or needs_gradient(value)):
        return
    if not is_computed(base) and (base.requires_grad or parameters.is_parameter(base)):
        return
    shape, value_shape = base.size(), value.size() if needs_gradient(value) else torch.Size()
    if target is base and index is ... and needs_gradient(value) and value_shape == shape:
        attach(base, "a write", (value, lambda grad: grad))
    else:
        origins = _traced(_layout(target), index, value_shape, _layout(base))

        def what_remains(grad: CrypTensor) -> CrypTensor:
            return sent_back(grad, positions(shape).masked_fill(origins >= 0, -1), shape)

        written = value, lambda grad: sent_back(grad, origins, value_shape)
        attach(base, "a write", (base, what_remains), written)
    for view in aliases_of(base):
        if vars(view).get("_base") is base:
            _select_from(base, view)

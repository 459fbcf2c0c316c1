"""Writes in place, and the views through which they reach other tensors.

A view knows its root, the tensor that it was taken from, and a root knows its living views. A write
through any of them gives the root a new node, and each view becomes a selection from that.

A leaf that requires a gradient and a module's parameter stay leaves: a write only sets values.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary

import torch
from crypten import CrypTensor

from mpcpack.compat.autograd import parameters
from mpcpack.compat.autograd.graph import (
    attach,
    is_computed,
    is_recording,
    memory_of,
    needs_gradient,
    tensors_in,
)
from mpcpack.compat.autograd.selections import positions, sent_back
from mpcpack.compat.patching import Method

Layout = tuple[torch.Size, tuple[int, ...], int]


def _state(tensor: Any) -> dict[str, Any]:
    return object.__getattribute__(tensor, "__dict__")


def _overlap(first: Any, second: Any) -> bool:
    return memory_of(first).untyped_storage() is memory_of(second).untyped_storage()


def _root_of(tensor: Any) -> Any:
    root = _state(tensor).get("_root")
    return root if root is not None and _overlap(root, tensor) else tensor


def link(tensor: Any, results: Any) -> Any:
    """Notes which of an operation's results are views of its operand."""
    root = _root_of(tensor)
    for result in results if isinstance(results, tuple) else [results]:
        if result is not root and _overlap(result, root):
            _state(result)["_root"] = root
            if "_views" not in (state := _state(root)):
                state["_views"] = WeakValueDictionary()
            state["_views"][id(result)] = result
    return results


def _stays_a_leaf(root: Any) -> bool:
    return not is_computed(root) and (root.requires_grad or parameters.is_parameter(root))


def _layout(tensor: Any) -> Layout:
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


def _select_from(root: Any, view: Any) -> None:
    whole, part = _layout(root), _layout(view)

    def gradient(grad: Any) -> Any:
        return sent_back(grad, _traced(whole, ..., whole[0], part), whole[0])

    attach(view, "a view", (root, gradient))


def record_write(target: Any, index: Any, value: Any) -> None:
    """Records that `target[index] = value` has happened."""
    root = _root_of(target)
    if not (root.requires_grad or needs_gradient(value)) or _stays_a_leaf(root):
        return
    shape, value_shape = root.size(), value.size() if needs_gradient(value) else torch.Size()
    if target is root and index is ... and needs_gradient(value) and value_shape == shape:
        attach(root, "a write", (value, lambda grad: grad))
    else:
        origins = _traced(_layout(target), index, value_shape, _layout(root))

        def what_remains(grad: Any) -> Any:
            return sent_back(grad, positions(shape).masked_fill(origins >= 0, -1), shape)

        written = value, lambda grad: sent_back(grad, origins, value_shape)
        attach(root, "a write", (root, what_remains), written)
    for view in list(_state(root).get("_views", {}).values()):
        if _overlap(view, root):
            _select_from(root, view)


def recorded_copy(original: Method) -> Method:
    @wraps(original)
    def copy_(self: Any, other: Any) -> None:
        original(self, other)
        if is_recording():
            record_write(self, ..., other)

    return copy_


def recorded_assignment(original: Method) -> Method:
    @wraps(original)
    def set_item(self: Any, index: Any, value: Any) -> None:
        original(self, index, value)
        if is_recording():
            record_write(self, index, value)

    return set_item


def in_place(tensor: Any, name: str, unrecorded: Callable[[], Method]) -> Method:
    """The method `name`, which computes a new value and writes it to the tensor."""

    def call(*args: Any, **kwargs: Any) -> Any:
        operands = tensors_in([tensor, *args, *kwargs.values()])
        if not (is_recording() and any(map(needs_gradient, operands))):
            with CrypTensor.no_grad():
                return unrecorded()(*args, **kwargs)
        root = _root_of(tensor)
        if root is tensor and tensor.requires_grad and not is_computed(tensor):
            raise RuntimeError(
                f"Autograd is not supported for in-place functions on a leaf that requires grad. "
                f"Call {name} under crypten.no_grad(), or use {name[:-1]}."
            )

        def spared(value: Any) -> Any:
            """The gradient may need the values that are about to be overwritten."""
            is_affected = isinstance(value, CrypTensor) and _overlap(value, tensor)
            return value.clone() if is_affected else value

        named = {key: spared(value) for key, value in kwargs.items()}
        tensor.copy_(getattr(tensor.clone(), name[:-1])(*map(spared, args), **named))
        return tensor

    return call

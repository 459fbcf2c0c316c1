"""Follows values through the memory of dummies, which covers every view and write in one way.

A view needs no step. Reading one selects from the value that its storage holds, and writing to one
gives the storage a new value.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mpcpack.secret.layout import concat, locally, permute, positions, reshape, spread, take
from mpcpack.secret.values import Value, differentiable, is_secret
from mpcpack.torch_ops.plans import Plan, Result, Slot, Step, refuse_nan


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _order(tensor: Tensor) -> list[int]:
    """Its axes as they lie in memory, the outermost first."""
    return sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _permuted(x: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
    return permute(x if x.shape == shape else reshape(x, shape), axes)


def _part(whole: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    whole = whole.contiguous()
    return whole.as_strided(size, stride, whole.storage_offset() + offset)


_secret_part = locally("as_strided", lambda *view: _part(*view).contiguous())


def _strided(x: Value, *geometry: Any) -> Value:
    """A view of a contiguous value, which unlike `_selected` needs no index of its size."""
    if not is_secret(x):
        return _part(x, *geometry)
    shape = x.shape

    def gradient(grad: Value) -> Value:
        index = _part(positions(shape), *geometry).reshape(-1)
        return reshape(spread(reshape(grad, [-1]), 0, index, shape.numel()), shape)

    return differentiable(_secret_part(x, *geometry), (x, gradient))


def _selected(x: Value, index: Tensor) -> Value:
    return take(reshape(x, [-1]), 0, index)


def _patched(old: Value, new: Value, index: Tensor) -> Value:
    return take(concat([reshape(old, [-1]), reshape(new, [-1])], 0), 0, index)


class _Contents:
    """A storage holds the value in `slot`, laid out as `tensor` was."""

    def __init__(self, tensor: Tensor, slot: Slot, secret: bool) -> None:
        self.tensor, self.geometry = tensor, _geometry(tensor)
        self.slot, self.secret = slot, secret
        self.is_in_order = tensor.is_contiguous() and not tensor.storage_offset()
        self.reads: dict[tuple[Any, ...], Slot] = {self.geometry: slot}

    @cached_property
    def places(self) -> Tensor:
        """For each element of the storage, its position in the value."""
        places = torch.zeros(_capacity(self.tensor), dtype=torch.long)
        places.as_strided(*self.geometry).copy_(positions(self.geometry[0]))
        return places


class Memory:
    """A storage that it does not know holds constants. It runs outside the tracer's mode."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._contents: dict[int, _Contents] = {}

    def is_variable(self, tensor: Tensor) -> bool:
        return tensor.numel() > 0 and storage_of(tensor) in self._contents

    def is_secret(self, tensor: Tensor) -> bool:
        return self.is_variable(tensor) and self._contents[storage_of(tensor)].secret

    def hold(self, tensor: Tensor, slot: Slot, secret: bool) -> None:
        order = _order(tensor)
        stored = tensor if tensor.is_contiguous() else tensor.permute(order)
        # A value in another order is held as it lies in memory, by a step that few reads need.
        if stored is not tensor and stored.is_contiguous():
            moved = self._step(permute, [slot, tuple(order)], stored)
            contents = _Contents(stored, moved, secret)
            contents.reads[_geometry(tensor)] = slot
        else:
            contents = _Contents(tensor, slot, secret)
        self._contents[storage_of(tensor)] = contents

    def read(self, tensor: Tensor) -> Slot:
        if not self.is_variable(tensor):
            return self._plan.new_slot(tensor.clone(memory_format=torch.contiguous_format))
        contents, geometry = self._contents[storage_of(tensor)], _geometry(tensor)
        if geometry not in contents.reads:
            order = _order(tensor)
            stored = tensor.permute(order)
            move: Callable[..., Value]
            operands: list[Any]
            if not contents.is_in_order:
                index = contents.places.as_strided(*geometry).clone()
                move, operands = _selected, [self._plan.new_slot(index)]
            elif stored.is_contiguous() and stored.numel() == contents.geometry[0].numel():
                move, operands = _permuted, [stored.shape, tuple(map(order.index, sorted(order)))]
            else:
                move, operands = _strided, list(geometry)
            contents.reads[geometry] = self._step(move, [contents.slot, *operands], tensor)
        return contents.reads[geometry]

    def alias(self, tensor: Tensor, value: Tensor) -> None:
        """Makes a new dummy hold the elements of `value`, in its own shape."""
        if not self.is_variable(value):
            tensor.copy_(value.reshape(tensor.shape))
            return
        slot, secret = self.read(value), self.is_secret(value)
        if value.shape != tensor.shape:
            slot = self._step(reshape, [slot, tensor.shape], tensor, secret)
        if not secret:
            tensor.copy_(value.reshape(tensor.shape))
        self.hold(tensor, slot, secret)

    def write(self, target: Tensor, value: Tensor) -> None:
        """`value` has the target's shape and dtype."""
        secret, size = self.is_secret(value), _capacity(target)
        if target.numel() == size and torch._debug_has_internal_overlap(target) != 1:
            self.hold(target, self.read(value), secret)
        elif target.numel():
            whole = target.as_strided([size], [1], 0)
            index = torch.arange(size)
            index.as_strided(*_geometry(target)).copy_(size + positions(target.shape))
            secret = secret or self.is_secret(whole)
            operands = [self.read(whole), self.read(value), self._plan.new_slot(index)]
            self.hold(whole, self._step(_patched, operands, whole, secret), secret)
        target.copy_(value.clone())

    def _step(
        self, function: Callable[..., Any], args: list[Any], like: Tensor, secret: bool = False
    ) -> Slot:
        slot, result = self._plan.new_slot(), Result(like.shape, like.dtype)
        self._plan.steps.append(Step(function, args, {}, [slot], [result], secret, []))
        return slot

    def record(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        outputs: Sequence[Tensor],
        secret: bool,
    ) -> None:
        """Adds a step whose results the new dummies in `outputs` stand for."""
        public_floats = []

        def template(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return [template(item) for item in argument]
            if not isinstance(argument, Tensor):
                if secret:
                    refuse_nan(argument)
                return argument
            slot = self.read(argument)
            if secret and not self.is_variable(argument):
                refuse_nan(argument)
            elif secret and argument.is_floating_point() and not self.is_secret(argument):
                public_floats.append(slot)
            return slot

        args, kwargs = template(args), {key: template(value) for key, value in kwargs.items()}
        results: list[Result | None] = [Result(output.shape, output.dtype) for output in outputs]
        if secret and "results" in inspect.signature(function).parameters:
            kwargs["results"] = results
        slots = [self._plan.new_slot() for _ in outputs]
        self._plan.steps.append(
            Step(function, list(args), kwargs, slots, results, secret, public_floats)
        )
        for output, slot in zip(outputs, slots, strict=True):
            if output.numel():
                self.hold(output, slot, secret)

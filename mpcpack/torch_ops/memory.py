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

from mpcpack.secret.layout import permute, positions, reshape, take
from mpcpack.secret.values import Value
from mpcpack.torch_ops.plans import Plan, Result, Slot, Step, join, refuse_nan


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _permuted(x: Value, shape: Sequence[int], axes: Sequence[int], as_view: bool) -> Value:
    x = x if x.shape == shape else reshape(x, shape)
    return x.permute(axes) if as_view and axes else permute(x, axes)


def _selected(x: Value, index: Tensor) -> Value:
    return take(reshape(x, [-1]), 0, index)


def _patched(old: Value, new: Value, index: Tensor) -> Value:
    return take(join([reshape(old, [-1]), reshape(new, [-1])]), 0, index)


class _Contents:
    """A storage holds the value in `slot`, laid out as `tensor` was."""

    def __init__(self, tensor: Tensor, slot: Slot, secret: bool) -> None:
        self.tensor, self.geometry = tensor, _geometry(tensor)
        self.slot, self.secret = slot, secret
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

    def held_by(self, tensor: Tensor) -> Slot | None:
        contents = self._contents.get(storage_of(tensor))
        return contents.slot if contents else None

    def hold(self, tensor: Tensor, slot: Slot, secret: bool) -> None:
        self._contents[storage_of(tensor)] = _Contents(tensor, slot, secret)

    def read(self, tensor: Tensor, as_view: bool = False) -> Slot:
        """`as_view` is for a call's result, which no step reads, and which so needs no copy."""
        if not self.is_variable(tensor):
            return self._plan.new_slot(tensor.clone(memory_format=torch.contiguous_format))
        contents, geometry = self._contents[storage_of(tensor)], _geometry(tensor)
        if geometry not in contents.reads:
            index = contents.places.as_strided(*geometry)
            order = sorted(range(index.dim()), key=lambda axis: -index.stride()[axis])
            stored = index.permute(order)
            if index.numel() == contents.geometry[0].numel() and stored.equal(
                positions(stored.shape)
            ):
                move: Any = _permuted
                axes = [order.index(axis) for axis in range(index.dim())]
                operands: Any = stored.shape, axes, as_view
            else:
                move, operands = _selected, [self._plan.new_slot(index.clone())]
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

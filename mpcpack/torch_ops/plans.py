"""A traced call: steps that read and fill numbered slots."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import crypten
import torch

from mpcpack.secret.layout import reshape
from mpcpack.secret.scales import lift
from mpcpack.secret.values import Value
from mpcpack.torch_ops.refusals import NOT_A_NUMBER, Refusal


class Slot(int):
    """Stands for a value in a step's arguments."""


class Result(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def refuse_nan(public: Any) -> None:
    if torch.is_tensor(public):
        if public.is_floating_point() and public.isnan().any():
            raise Refusal(NOT_A_NUMBER)
    elif public != public:
        raise Refusal(NOT_A_NUMBER)


def as_secret(value: Value) -> Value:
    """Public integers and booleans become whole secrets."""
    if isinstance(value, crypten.CrypTensor):
        return value
    refuse_nan(value)
    return lift(value, None if value.is_floating_point() else 0)


def _filled(argument: Any, slots: list[Value]) -> Any:
    if type(argument) is Slot:
        return slots[argument]
    return [_filled(item, slots) for item in argument] if type(argument) is list else argument


def _slots_in(arguments: Any) -> list[Slot]:
    if type(arguments) is list:
        return [slot for item in arguments for slot in _slots_in(item)]
    return [arguments] if type(arguments) is Slot else []


@dataclass
class Step:
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[Slot]
    results: list[Result | None]
    secret: bool
    public_floats: list[Slot]
    """The public operands of a secret step that vary from call to call, and must not hold NaN."""
    spent: list[Slot] = field(default_factory=list)
    """The slots that no later step reads."""

    def run(self, slots: list[Value]) -> None:
        for slot in self.public_floats:
            refuse_nan(slots[slot])
        kwargs = self.kwargs and {key: _filled(value, slots) for key, value in self.kwargs.items()}
        values = self.function(*_filled(self.args, slots), **kwargs)
        values = values if isinstance(values, (tuple, list)) else [values]
        for slot, result, value in zip(self.outputs, self.results, values, strict=False):
            if result is not None:
                value = as_secret(value) if self.secret else value
                slots[slot] = value if value.shape == result.shape else reshape(value, result.shape)
        for slot in self.spent:
            slots[slot] = None


class Output(NamedTuple):
    slot: Slot
    dtype: torch.dtype
    source: int | None = None
    """The input that this is, or is a view of."""
    is_view: bool = False
    strides: tuple[int, ...] | None = None
    """Unless it is contiguous."""


@dataclass
class Plan:
    """The first slots hold the call's tensors."""

    slots: list[torch.Tensor | None] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    structure: Any = None
    writes: dict[int, Slot] = field(default_factory=dict)
    """The new value of each input that the call changes."""
    repeatable: bool = True
    """False if the trace looked at the values of a public input."""
    dtypes: list[torch.dtype] = field(default_factory=list)
    """What the call's tensors were taken for."""
    is_random: bool = False

    def new_slot(self, constant: torch.Tensor | None = None) -> Slot:
        self.slots.append(constant)
        return Slot(len(self.slots) - 1)

    def prune(self) -> None:
        """Drops the steps and results that the call does not return."""
        needed = {output.slot for output in self.outputs if isinstance(output, Output)}
        needed.update(self.writes.values())
        kept = []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                for place, slot in enumerate(step.outputs):
                    if slot not in needed:
                        step.results[place] = None
                step.spent = list({*_slots_in([*step.args, *step.kwargs.values()])} - needed)
                needed.update(step.spent)
                kept.append(step)
        self.steps = kept[::-1]
        self.slots = [value if slot in needed else None for slot, value in enumerate(self.slots)]

    @property
    def nbytes(self) -> int:
        return sum(constant.nbytes for constant in self.slots if constant is not None)

    def run(self, inputs: list[Value]) -> list[Value]:
        slots = inputs + self.slots[len(inputs) :]
        for step in self.steps:
            step.run(slots)
        return slots

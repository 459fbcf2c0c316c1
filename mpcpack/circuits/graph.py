"""A circuit as a list of integer steps, and the one interpreter that every back end shares.

Every value has a leading batch axis, of length 1 for a constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpcpack._text import table

Shape = tuple[int, ...]


def bit_width(low: int, high: int) -> int:
    """Bits of the narrowest type that holds both: two's complement if `low` is negative."""
    if low >= 0:
        return max(high.bit_length(), 1)
    return max((-low - 1).bit_length(), max(high, 0).bit_length()) + 1


def sum_and_difference_bits(left: tuple[int, int], right: tuple[int, int]) -> int:
    """The signed width that holds `a + b` and `a - b`, from whose squares FHE gets `a * b`."""
    (low, high), (other_low, other_high) = left, right
    return bit_width(
        min(low + other_low, low - other_high, -1), max(high + other_high, high - other_low)
    )


@dataclass(frozen=True)
class Table:
    """Row `row_of[element]` of `entries` holds an element's result for each value from `first`."""

    first: int
    entries: np.ndarray
    defined: np.ndarray
    row_of: np.ndarray

    def read(self, value: np.ndarray) -> np.ndarray:
        """A value beyond the table gets the nearest entry."""
        last = self.entries.shape[1] - 1
        return self.entries[self.row_of, np.minimum(np.maximum(value - self.first, 0), last)]


@dataclass(frozen=True)
class Instruction:
    """`data` is a constant's value, a look-up's table, or the flat positions that a step gathers.

    "take" gathers from its operands laid end to end. "sum" and "max" gather, then reduce the
    last axis.
    """

    op: str
    operands: tuple[int, ...]
    shape: Shape
    data: Any
    label: str
    site: str
    low: int
    high: int
    narrowed: bool = False

    @property
    def bits(self) -> int:
        return bit_width(self.low, self.high)

    def stray(self, value: np.ndarray) -> int | None:
        """The first element outside this step's range."""
        strays = value[(value < self.low) | (value > self.high)]
        return int(strays[0]) if strays.size else None


@dataclass(frozen=True)
class Graph:
    """The steps in running order, inputs first."""

    steps: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> list[Instruction]:
        return [step for step in self.steps if step.op == "input"]

    def results(self, values: Sequence[Any]) -> list[Any]:
        return [values[number] for number in self.outputs]

    def __str__(self) -> str:
        rows = [_describe(number, step) for number, step in enumerate(self.steps)]
        return "\n".join([*table(rows), f"return {_references(self.outputs)}"])


def _references(numbers: Sequence[int]) -> str:
    return ", ".join(f"%{number}" for number in numbers)


def _describe(number: int, step: Instruction) -> tuple[str, ...]:
    call = f"{step.label}({_references(step.operands)})" if step.operands else step.label
    span = f"[{step.low}, {step.high}]" + (" narrowed" if step.narrowed else "")
    kind = f"{'int' if step.low < 0 else 'uint'}{step.bits}{list(step.shape) or ''}"
    return f"%{number} = {call}", kind, span, step.site


class Evaluator:
    """Arithmetic in the clear. A back end replaces what it cannot do on its own values."""

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        """The value of every step."""
        values: list[Any] = []
        for number, step in enumerate(graph.steps):
            if step.op == "constant":
                values.append(step.data[None])
                continue
            sources = [graph.steps[operand] for operand in step.operands]
            operands = [values[operand] for operand in step.operands]
            value = self.apply(step.op, operands, step.data, sources) if sources else inputs[number]
            values.append(self.finish(value, step))
        return values

    def apply(
        self, op: str, values: Sequence[Any], data: Any, sources: Sequence[Instruction] = ()
    ) -> Any:
        """One operation. `sources` are the steps behind the values, which a back end needs."""
        if op == "lookup":
            return self.lookup(values[0], data)
        if op in ("add", "sub", "mul", "matmul"):
            rank = max(len(value.shape) for value in values) - 1
            values = [with_rank(value, rank) for value in values]
        public = {slot for slot, source in enumerate(sources) if source.op == "constant"}
        if op in ("mul", "matmul"):
            return multiply(op, *values) if public else self.product(op, *values)
        values = [self.as_secret(v) if slot in public else v for slot, v in enumerate(values)]
        if op in ("add", "sub"):
            return values[0] + values[1] if op == "add" else values[0] - values[1]
        gathered = self.take(values, data)
        if op == "sum":
            return np.sum(gathered, axis=-1)
        return self._tournament(gathered, sources) if op == "max" else gathered

    def _tournament(self, value: Any, sources: Sequence[Instruction]) -> Any:
        rest = (slice(None),) * (len(value.shape) - 1)  # concrete cannot index with `...`
        while (count := value.shape[-1]) > 1:
            half = (count + 1) // 2  # with an odd count the middle element plays twice
            left, right = value[(*rest, slice(half))], value[(*rest, slice(count - half, count))]
            value = self.maximum(left, right, sources)
        return value.reshape(value.shape[:-1])

    def as_secret(self, constant: np.ndarray) -> Any:
        return constant

    def take(self, values: Sequence[Any], positions: np.ndarray) -> Any:
        flat = [value.reshape(len(value), -1) for value in values]
        if len(flat) > 1:
            batch = max(map(len, flat))
            flat = [np.hstack([np.broadcast_to(part, (batch, part.shape[1])) for part in flat])]
        return flat[0][:, positions]

    def product(self, op: str, left: Any, right: Any) -> Any:
        """Multiplies two secrets."""
        return multiply(op, left, right)

    def maximum(self, left: Any, right: Any, sources: Sequence[Instruction]) -> Any:
        return np.maximum(left, right)

    def lookup(self, value: Any, table: Table) -> Any:
        return table.read(value)

    def finish(self, value: Any, step: Instruction) -> Any:
        return value


def multiply(op: str, left: Any, right: Any) -> Any:
    return left @ right if op == "matmul" else left * right


def with_rank(value: Any, rank: int) -> Any:
    """Inserts axes after the batch axis, so that NumPy's broadcasting leaves that one alone."""
    missing = rank + 1 - len(value.shape)
    return value.reshape((value.shape[0], *[1] * missing, *value.shape[1:])) if missing else value

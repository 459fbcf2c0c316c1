"""A circuit as a list of integer steps, and the one interpreter that every back end shares.

Every value has a leading batch axis, of length 1 for a constant.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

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

    @property
    def type_name(self) -> str:
        name = f"{'int' if self.low < 0 else 'uint'}{self.bits}"
        return f"{name}{list(self.shape)}" if self.shape else name


@dataclass(frozen=True)
class Graph:
    """The steps in running order, inputs first."""

    steps: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> list[Instruction]:
        return [step for step in self.steps if step.op == "input"]

    def __str__(self) -> str:
        rows = [_describe(number, step) for number, step in enumerate(self.steps)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, f"return {_references(self.outputs)}"])


def _references(numbers: Sequence[int]) -> str:
    return ", ".join(f"%{number}" for number in numbers)


def _describe(number: int, step: Instruction) -> tuple[str, ...]:
    call = f"{step.label}({_references(step.operands)})" if step.operands else step.label
    span = f"[{step.low}, {step.high}]" + (" narrowed" if step.narrowed else "")
    return f"%{number} = {call}", step.type_name, span, step.site


class Evaluator:
    """Arithmetic in the clear. A back end replaces what it cannot do on its own values."""

    def as_secret(self, constant: np.ndarray, batch: int) -> Any:
        return np.broadcast_to(constant, (batch, *constant.shape[1:]))

    def take(self, values: Sequence[Any], positions: np.ndarray) -> Any:
        flat = [value.reshape(len(value), -1) for value in values]
        return (np.concatenate(flat, axis=1) if len(flat) > 1 else flat[0])[:, positions]

    def product(self, op: str, left: Any, right: Any) -> Any:
        """Multiplies two secrets."""
        return multiply(op, left, right)

    def maximum(self, left: Any, right: Any, operand: Instruction | None) -> Any:
        return np.maximum(left, right)

    def lookup(self, value: Any, table: Table) -> Any:
        return table.entries[table.row_of, value - table.first]

    def finish(self, value: Any, step: Instruction) -> Any:
        return value


def multiply(op: str, left: Any, right: Any) -> Any:
    return left @ right if op == "matmul" else left * right


def with_rank(value: Any, rank: int) -> Any:
    """Inserts axes after the batch axis, so that NumPy's broadcasting leaves that one alone."""
    missing = rank + 1 - len(value.shape)
    return value.reshape((value.shape[0], *[1] * missing, *value.shape[1:])) if missing else value


def _tournament(evaluator: Evaluator, value: Any, operand: Instruction | None) -> Any:
    rest = (slice(None),) * (len(value.shape) - 1)  # concrete cannot index with `...`
    while (count := value.shape[-1]) > 1:
        half = (count + 1) // 2  # with an odd count the middle element plays twice
        left, right = value[(*rest, slice(half))], value[(*rest, slice(count - half, count))]
        value = evaluator.maximum(left, right, operand)
    return value.reshape(value.shape[:-1])


def apply(
    evaluator: Evaluator,
    op: str,
    values: Sequence[Any],
    public: Sequence[bool],
    data: Any,
    operand: Instruction | None = None,
) -> Any:
    """One operation. `public` marks the constants; `operand` is the step behind `values[0]`."""
    if op == "lookup":
        return evaluator.lookup(values[0], data)
    if op in ("add", "sub", "mul", "matmul"):
        rank = max(len(value.shape) for value in values) - 1
        values = [with_rank(value, rank) for value in values]
    if op in ("mul", "matmul"):
        return multiply(op, *values) if any(public) else evaluator.product(op, *values)
    batch = max(value.shape[0] for value in values)
    values = [
        evaluator.as_secret(value, batch) if is_public else value
        for value, is_public in zip(values, public, strict=True)
    ]
    if op in ("add", "sub"):
        return values[0] + values[1] if op == "add" else values[0] - values[1]
    gathered = evaluator.take(values, data)
    if op == "sum":
        return np.sum(gathered, axis=-1)
    return _tournament(evaluator, gathered, operand) if op == "max" else gathered


def each_value(graph: Graph, inputs: Sequence[Any], evaluator: Evaluator) -> Iterator[Any]:
    """Yields the value of each step before it computes the next."""
    values: list[Any] = []
    for number, step in enumerate(graph.steps):
        if step.op == "constant":
            value = step.data[None]
        elif step.op == "input":
            value = evaluator.finish(inputs[number], step)
        else:
            sources = [graph.steps[operand] for operand in step.operands]
            public = [source.op == "constant" for source in sources]
            operands = [values[operand] for operand in step.operands]
            value = apply(evaluator, step.op, operands, public, step.data, sources[0])
            value = evaluator.finish(value, step)
        values.append(value)
        yield value


def evaluate(graph: Graph, inputs: Sequence[Any], evaluator: Evaluator) -> list[Any]:
    values = list(each_value(graph, inputs, evaluator))
    return [values[number] for number in graph.outputs]

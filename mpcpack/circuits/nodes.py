"""What tracing records: integer operations, and element-wise formulas that become tables."""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpcpack.circuits.graph import Evaluator, Shape, multiply, with_rank
from mpcpack.wire.sites import user_site

# Ranges are worked out in float64, which holds every integer up to here.
INTEGER_BITS = 53
_MACHINERY = ("numpy.", "mpcpack.", "functools")
_serial_numbers = itertools.count()


def fits(values: Any) -> Any:
    """Which values are finite and small enough to be a circuit's integers."""
    return np.abs(np.asarray(values, dtype=np.float64)) < 2.0 ** (INTEGER_BITS - 1)


def current_site() -> str:
    """The user's line, past NumPy's operators and the generated `__init__` of a dataclass."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_MACHINERY):
        frame = frame.f_back
    return str(user_site(frame))


@dataclass(eq=False)
class Node:
    """An operation. `samples` is its value for each member of the inputset.

    All are on int64 but a "formula": an element-wise function, in any type, of one other node.
    """

    op: str
    operands: tuple["Node", ...]
    samples: np.ndarray
    data: Any = None
    label: str = ""
    limits: tuple[float, float] = (-math.inf, math.inf)
    site: str = field(default_factory=current_site)
    serial: int = field(default_factory=lambda: next(_serial_numbers))

    @property
    def shape(self) -> Shape:
        return self.samples.shape[1:]


def ancestry(roots: Sequence[Node], through: str | None = None) -> list[Node]:
    """The roots and what they depend on, oldest first; if given, only `through` one operation."""
    seen, waiting = set(roots), list(roots)
    while waiting:
        node = waiting.pop()
        fresh = set(node.operands if through in (None, node.op) else ()) - seen
        seen |= fresh
        waiting += fresh
    return sorted(seen, key=lambda node: node.serial)


def formula(function: Callable[..., Any], *arguments: Any) -> Node:
    """Arguments are nodes or constants. Those are copied, since the table is filled much later."""
    parts = tuple(argument for argument in arguments if isinstance(argument, Node))
    fixed = [a if isinstance(a, Node) or not np.ndim(a) else np.array(a) for a in arguments]
    rank = max(len(np.shape(argument)) for argument in fixed)
    samples = _call(function, fixed, {part: with_rank(part.samples, rank) for part in parts})
    return Node("formula", parts, samples, (function, fixed))


def _call(function: Callable[..., Any], arguments: list[Any], known: dict[Node, Any]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(function(*(known[a] if isinstance(a, Node) else a for a in arguments)))


def tabulate(last: Node, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A formula's values, and where they are defined: infinity and NaN round to no integer."""
    first, *parts = ancestry([last], through="formula")
    known, defined = {first: source}, True
    for part in parts:
        function, arguments = part.data
        known[part] = _call(function, arguments, known)
        if function is np.ndarray.astype and known[part].dtype.kind in "iu":
            defined = defined & fits(known[part.operands[0]])
    return known[last], np.broadcast_to(defined, known[last].shape)


def refuse_overflow(op: str, left: np.ndarray, right: np.ndarray) -> None:
    """Raises if a product is too wide; int64 would wrap around without a word."""
    if not fits(multiply(op, left.astype(np.float64), right.astype(np.float64))).all():
        raise OverflowError(
            f"The product at {current_site()} needs more than {INTEGER_BITS} bits. "
            "Call requant() on its operands first, or use fewer bits."
        )


def constant(value: Any) -> Node:
    array = np.array(value, dtype=np.int64)
    return Node("constant", (), array[None], array)


def operation(op: str, operands: Sequence[Node], data: Any = None, label: str = "") -> Node:
    values = [operand.samples for operand in operands]
    if op in ("mul", "matmul"):
        rank = max(len(operand.shape) for operand in operands)
        refuse_overflow(op, *(with_rank(value, rank) for value in values))
    return Node(op, tuple(operands), Evaluator().apply(op, values, data), data, label)


def confine(node: Node, dtype: np.dtype) -> None:
    """NumPy's result wraps around outside a narrow type, so the circuit must not go there."""
    limits = np.iinfo(dtype)
    node.limits = (limits.min, limits.max)
    if node.samples.min() < limits.min or node.samples.max() > limits.max:
        raise OverflowError(
            f"The result at {node.site} wraps around in {dtype} for a member of the inputset. "
            "Convert the operands with astype(np.int64) first."
        )


def rearrange(operands: Sequence[Node], move: Callable[..., Any], label: str) -> Node:
    """Records any NumPy shape operation, by watching where it moves the elements."""
    positions, start = [], 0
    for operand in operands:
        size = math.prod(operand.shape)
        positions.append(np.arange(start, start + size).reshape(operand.shape))
        start += size
    moved = np.array(move(*positions))
    if moved.size == 0:
        raise ValueError(f"{label} at {current_site()} leaves no elements for the circuit.")
    if len(operands) == 1 and np.array_equal(moved, positions[0]):
        return operands[0]
    if all(operand.op == "constant" for operand in operands):
        return constant(move(*(operand.data for operand in operands)))
    return operation("take", operands, moved, label)


def reduction(op: str, operand: Node, axis: Any, keepdims: bool) -> Node:
    positions = np.arange(math.prod(operand.shape)).reshape(operand.shape)
    shape = np.shape(positions.sum(axis=axis, keepdims=keepdims))
    axes = range(positions.ndim) if axis is None else np.atleast_1d(axis).tolist()
    positions = np.moveaxis(positions, list(axes), list(range(-len(axes), 0)))
    return operation(op, [operand], positions.reshape(*shape, -1))


def matrix_product(left: Node, right: Node) -> Node:
    shape = np.shape(np.matmul(np.zeros(left.shape, bool), np.zeros(right.shape, bool)))
    if len(left.shape) == 1:
        left = rearrange([left], lambda row: row[None], "reshape")
    if len(right.shape) == 1:
        right = rearrange([right], lambda column: column[:, None], "reshape")
    product = operation("matmul", [left, right])
    return rearrange([product], lambda matrix: matrix.reshape(shape), "reshape")


def lookup(source: Node, last: Node) -> Node:
    """The integers of the formula that ends in `last`."""
    source = rearrange([source], lambda value: np.broadcast_to(value, last.shape), "broadcast")
    samples, defined = tabulate(last, source.samples)
    if not defined.all():
        raise ValueError(
            f"The value rounded at {last.site} is infinite, NaN or too large for a member of "
            "the inputset. Look for a division by zero or the root of a negative number."
        )
    return Node("lookup", (source,), samples.astype(np.int64), last, site=last.site)

"""What tracing records: integer operations, and element-wise formulas that become tables."""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpcpack.circuits.graph import Evaluator, Shape, apply, multiply, with_rank
from mpcpack.wire.sites import user_site

# Ranges are worked out in float64, which holds every integer up to here.
INTEGER_BITS = 53
_serial_numbers = itertools.count()


def fits(values: Any) -> Any:
    """Which values are finite and small enough to be a circuit's integers."""
    return np.abs(np.asarray(values, dtype=np.float64)) < 2.0 ** (INTEGER_BITS - 1)


def current_site() -> str:
    """The user's line, past NumPy's operators and the generated `__init__` of a dataclass."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("numpy.", "mpcpack.")):
        frame = frame.f_back
    return str(user_site(frame))


@dataclass(eq=False)
class Node:
    """An integer operation. `samples` is its value for each member of the inputset."""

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


@dataclass(eq=False)
class Formula:
    """An element-wise function of one node. Arguments are formulas or constants.

    The formula without a function stands for the node itself.
    """

    function: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()
    constant_shape: Shape = ()
    site: str = field(default_factory=current_site)
    serial: int = field(default_factory=lambda: next(_serial_numbers))

    def __call__(self, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values, and where they are defined: infinity and NaN round to no integer."""
        defined: Any = True
        known: dict[Formula, Any] = {}
        with np.errstate(all="ignore"):
            for part in ancestry([self], lambda formula: formula.parts):
                if part.function is None:
                    known[part] = source
                    continue
                arguments = [known[a] if isinstance(a, Formula) else a for a in part.arguments]
                known[part] = part.function(*arguments)
                if part.function is cast and known[part].dtype.kind in "iu":
                    defined = defined & fits(arguments[0])
        values = known[self]
        return values, np.broadcast_to(defined, values.shape)

    @property
    def parts(self) -> list["Formula"]:
        return [argument for argument in self.arguments if isinstance(argument, Formula)]


def cast(values: np.ndarray, dtype_name: str) -> np.ndarray:
    return values.astype(dtype_name)


def ancestry(roots: Sequence[Any], parents: Callable[[Any], Sequence[Any]]) -> list[Any]:
    """The roots and all that they depend on, oldest first."""
    seen, waiting = set(roots), list(roots)
    while waiting:
        fresh = set(parents(waiting.pop())) - seen
        seen |= fresh
        waiting += fresh
    return sorted(seen, key=lambda item: item.serial)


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
    public = [operand.op == "constant" for operand in operands]
    return Node(op, tuple(operands), apply(Evaluator(), op, values, public, data), data, label)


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


def lookup(source: Node, formula: Formula) -> Node:
    shape = np.broadcast_shapes(source.shape, formula.constant_shape)
    source = rearrange([source], lambda value: np.broadcast_to(value, shape), "broadcast")
    samples, defined = formula(source.samples)
    if not defined.all():
        raise ValueError(
            f"The value rounded at {formula.site} is infinite, NaN or too large for a member of "
            "the inputset. Look for a division by zero or the root of a negative number."
        )
    return Node("lookup", (source,), samples.astype(np.int64), formula, site=formula.site)

"""Turns traced nodes into steps: works out each one's range and fills the tables.

A range covers every input inside the input ranges, by interval arithmetic on each element. Only
where that is more than the back end can afford is it narrowed, around what the inputset reached.
"""

import math
from collections.abc import Sequence

import numpy as np

from mpcpack.circuits.graph import Evaluator, Graph, Instruction, Shape, Table, bit_width, with_rank
from mpcpack.circuits.nodes import INTEGER_BITS, Node, ancestry, fits, tabulate

_MAX_TABLE_BITS = 22
Bounds = tuple[np.ndarray, np.ndarray]


def lower(inputs: list[Node], outputs: list[Node], table_bits: int, value_bits: int) -> Graph:
    """The bits are those up to which a back end gladly covers what the inputset never reached."""
    order = ancestry([*inputs, *outputs])
    affordable = dict.fromkeys(order, value_bits)
    for node in order:
        if node.op == "lookup":
            row_bits = (math.prod(_row_shape(node)) - 1).bit_length()
            bits = min(table_bits, _MAX_TABLE_BITS - row_bits)
            affordable[node.operands[0]] = min(affordable[node.operands[0]], bits)

    steps: list[Instruction] = []
    numbers: dict[Node, int] = {}
    bounds: dict[Node, Bounds] = {}
    for node in order:
        operands = tuple(numbers[operand] for operand in node.operands)
        data = _fill_table(node, steps[operands[0]]) if node.op == "lookup" else node.data
        lows, highs = _table_bounds(data) if node.op == "lookup" else _bounds(node, inputs, bounds)
        widest = int(lows.min()), int(highs.max())
        possible = int(max(widest[0], node.limits[0])), int(min(widest[1], node.limits[1]))
        low, high = _narrow(node, *possible, affordable[node])
        bounds[node] = lows.clip(low, high), highs.clip(low, high)
        if node.op == "lookup":
            data = _restrict(data, low, high)
        label, narrowed = node.label or node.op, (low, high) != widest
        step = Instruction(
            node.op, operands, node.shape, data, label, node.site, low, high, narrowed
        )
        numbers[node] = _place(step, steps)
    return Graph(tuple(steps), tuple(numbers[node] for node in outputs))


def _place(step: Instruction, steps: list[Instruction]) -> int:
    """Appends a step, unless it repeats a look-up, as rounding a value under two keys does."""
    for number, other in enumerate(steps if step.op == "lookup" else ()):
        if (other.op, other.operands) == (step.op, step.operands) and all(
            map(np.array_equal, vars(other.data).values(), vars(step.data).values())
        ):
            return number
    steps.append(step)
    return len(steps) - 1


def _bounds(node: Node, inputs: Sequence[Node], known: dict[Node, Bounds]) -> Bounds:
    if node.op == "constant":
        return node.samples.astype(float), node.samples.astype(float)
    if node.op == "input":
        if node not in inputs:
            raise ValueError(
                "The function uses a secret left over from an earlier compilation. Keep no "
                "value that was computed from its arguments between calls."
            )
        ones = np.ones((1, *node.shape))
        return ones * node.samples.min(), ones * node.samples.max()
    lows, highs = zip(*(known[operand] for operand in node.operands), strict=True)
    if node.op in ("mul", "matmul"):
        left, right = (
            [with_rank(bound, len(node.shape)) for bound in known[operand]]
            for operand in node.operands
        )
        if node.op == "matmul":
            return _matmul_bounds(*left, *right)
        corners = np.array([a * b for a in left for b in right])
        is_square = node.operands[0] is node.operands[1]
        return corners.min(0).clip(0 if is_square else -np.inf), corners.max(0)
    if node.op == "sub":
        lows, highs = (lows[0], highs[1]), (highs[0], lows[1])
    low, high = (Evaluator().apply(node.op, side, node.data) for side in (lows, highs))
    return low, (np.minimum(high, 0) if _subtracts_own_maximum(node) else high)


def _matmul_bounds(*bounds: np.ndarray) -> Bounds:
    left_low, left_high, right_low, right_high = bounds
    left, left_radius = (left_high + left_low) / 2, (left_high - left_low) / 2
    right, right_radius = (right_high + right_low) / 2, (right_high - right_low) / 2
    radius = np.abs(left) @ right_radius + left_radius @ (np.abs(right) + right_radius)
    return np.floor(left @ right - radius), np.ceil(left @ right + radius)


def _subtracts_own_maximum(node: Node) -> bool:
    """Spots softmax's `x - max(x)`, which intervals alone would let be large and positive."""
    if node.op != "sub":
        return False
    value, peak = node.operands
    if peak.op != "max" or peak.operands[0] is not value:
        return False
    positions = np.arange(math.prod(value.shape)).reshape(value.shape)
    group_of = np.empty(positions.size, np.int64)
    groups = np.arange(math.prod(peak.shape)).reshape(peak.shape)
    group_of[peak.data] = groups[..., None]
    return bool((group_of[positions] == groups).all())


def _narrow(node: Node, low: int, high: int, affordable: int) -> tuple[int, int]:
    if not fits(node.samples).all():
        raise OverflowError(
            f"{node.label or node.op} at {node.site} needs more than {INTEGER_BITS} bits. "
            "Call requant() on the way there, or use fewer bits."
        )
    if node.op in ("input", "constant") or high - low < 2**affordable:
        return low, high
    least, most = int(node.samples.min()), int(node.samples.max())
    bits = max(affordable, bit_width(least, most))
    if low < 0 and bit_width(min(least, -1), most) <= bits:
        return max(low, -(2 ** (bits - 1))), min(high, 2 ** (bits - 1) - 1)
    return max(low, 0), min(high, 2**bits - 1)


def _row_shape(lookup: Node) -> Shape:
    """The shape of the constants in a formula, each of which needs a row of the table."""
    return tabulate(lookup.data, np.array(lookup.operands[0].samples.flat[0]))[0].shape


def _fill_table(node: Node, source: Instruction) -> Table:
    row_shape = _row_shape(node)
    rows, length = math.prod(row_shape), source.high - source.low + 1
    if rows * length > 2**_MAX_TABLE_BITS:
        raise ValueError(
            f"The look-up at {node.site} needs {rows * length:,} entries, and the limit is "
            f"{2**_MAX_TABLE_BITS:,}: it reads {source.bits}-bit values"
            + (f", with a table for each of {rows} constants. " if rows > 1 else ". ")
            + "Use fewer bits, or call requant() before the product that makes them so wide."
        )
    domain = np.arange(source.low, source.high + 1).reshape(length, *[1] * len(row_shape))
    values, defined = (array.reshape(length, rows).T for array in tabulate(node.data, domain))
    row_of = np.broadcast_to(np.arange(rows).reshape(row_shape), node.shape)
    return Table(source.low, values.astype(np.int64), defined, row_of)


def _table_bounds(table: Table) -> Bounds:
    lows = np.where(table.defined, table.entries, np.inf).min(axis=1)
    highs = np.where(table.defined, table.entries, -np.inf).max(axis=1)
    return lows[table.row_of[None]], highs[table.row_of[None]]


def _restrict(table: Table, low: int, high: int) -> Table:
    entries = table.entries.clip(low, high)
    return Table(table.first, entries, table.defined & (entries == table.entries), table.row_of)

"""What must hold of each step's values. It repeats the step in floats, and imports no torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mpcpack.runtime.ranges.findings import CallSite, Finding
from mpcpack.wire.sites import Site

Array: TypeAlias = np.ndarray

_MASKED = 2.0**30  # what a public infinity becomes beside a secret
# In a job that handles raw shares, a ring element this large is taken for a mask.
_RANDOM_FROM = 2.0**44


class Step(NamedTuple):
    """A step without its numbers. Its result must be under 2^(`room` - `bits`) in size."""

    name: str
    site: Site
    layer: str | None
    bits: int
    room: int
    precision: int  # the config's, which a gradient's bits exceed
    operand_bits: tuple[int | None, ...]  # None for a public operand
    parameters: tuple[Any, ...]

    @property
    def limit(self) -> float:
        return 2.0 ** (self.room - self.bits)


class Rule(NamedTuple):
    exact: Callable[..., Array]  # of the operands, and then the parameters
    operands: int = 1
    is_sum: bool = False  # nothing is truncated, so the whole ring serves
    is_product: bool = False
    bounds: Callable[..., tuple[float, float, str]] | None = None  # torch's
    bounded: Callable[..., Array] = lambda x, *_: x  # what they hold for, from the operands
    remedy: str = "A secret is always a finite number. Clamp, shift or mask the input first."


def _quotient(a: Array, b: Array) -> Array:
    return np.where(b == 0, 0, a / b)


def _convolved(name: str, x: Array, weight: Array, options: dict[str, Any] | None = None) -> Array:
    import torch

    return getattr(torch, name)(torch.tensor(x), torch.tensor(weight), **options or {}).numpy()


def _spread(x: Array, axis: int, index: Array, size: int) -> Array:
    sums = np.zeros((size, *(rows := np.moveaxis(x, axis, 0)).shape[1:]))
    np.add.at(sums, index, rows)
    return sums


def _of_positive(function: Callable[[Array], Array]) -> Rule:
    return Rule(
        lambda x, *_: np.where(x > 0, function(x), 0),
        bounds=lambda *_: (0, math.inf, "the operand is negative"),
    )


def _unsettled(correction: Array, x: Array, pivots: Array) -> Array:
    """By what part of itself the last refinement moved each solution."""
    moved, size = (np.abs(each).max((-2, -1)) for each in (correction, x))
    return np.atleast_1d(np.where(pivots.all((-2, -1)), moved / (1 + size), 1))


_ORDERING = "tournament", "largest_and_label", "softmax", "log_sum_exp", "sort"

RULES = {
    "add": Rule(np.add, 2, is_sum=True),
    "sub": Rule(np.subtract, 2, is_sum=True),
    "less": Rule(np.subtract, 2, is_sum=True),
    **dict.fromkeys(_ORDERING, Rule(lambda x, *_: np.ptp(x, -1), is_sum=True)),
    "sum": Rule(np.sum, is_sum=True),
    "cumsum": Rule(np.cumsum, is_sum=True),
    "index_add": Rule(_spread, is_sum=True),
    "spread": Rule(lambda x, at, _: np.bincount(at.ravel() + 1, x.ravel())[1:], is_sum=True),
    "rescale": Rule(lambda x, _: x, is_sum=True),
    "mul": Rule(lambda a, b, *_: a * b, 2, is_product=True),
    "matmul": Rule(lambda a, b, *_: a @ b, 2, is_product=True),
    **{
        name: Rule(partial(_convolved, name), 2, is_product=True)
        for name in ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
    },
    "div": Rule(_quotient, 2),
    "divide": Rule(_quotient, 2),
    "exp": Rule(np.exp),
    "log": _of_positive(np.log),
    "sqrt": _of_positive(np.sqrt),
    "rsqrt": _of_positive(lambda x: x**-0.5),
    "mean_square": Rule(lambda x, divisor: np.square(x).sum(-1) / divisor),
    **dict.fromkeys(("length", "unit_rms"), Rule(lambda x, *_: np.linalg.norm(x, axis=-1))),
    "solve": Rule(
        lambda *_: np.empty(0),
        operands=3,
        bounds=lambda: (0, 0.05, "the matrix is singular, or too nearly so for this precision"),
        bounded=_unsettled,
        remedy="Add a multiple of the identity to it, or use more fractional bits.",
    ),
    "require_within": Rule(
        lambda *_: np.empty(0), bounds=lambda low, high, what: (low, high, f"torch refuses {what}")
    ),
}
_SHOWN_AS = {"divide": "div", "length": "norm", "mean_square": "var", "unit_rms": "norm"}
_SHOWN_AS |= {"require_within": "the call", **dict.fromkeys(_ORDERING, "a comparison")}


def largest(values: Array) -> float:
    """The value furthest from zero."""
    return max(float(values.max()), float(values.min()), key=abs) if values.size else 0.0


def place_of(step: Step) -> CallSite:
    return CallSite(_SHOWN_AS.get(step.name, step.name), step.site, step.layer)


def decoded(step: Step, operands: Sequence[Array]) -> list[Array]:
    """The numbers that opened shares and public operands stand for."""
    infinite = step.limit if RULES[step.name].is_sum else 2.0**63
    return [
        np.where(np.abs(each) < infinite, each, np.sign(each) * _MASKED)
        if bits is None
        else each * 2.0**-bits
        for each, bits in zip(map(np.atleast_1d, operands), step.operand_bits, strict=True)
    ]


def result_of(step: Step, numbers: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(RULES[step.name].exact(*numbers, *step.parameters))


def is_masked(step: Step, numbers: Sequence[Array]) -> bool:
    pairs = zip(numbers, step.operand_bits, strict=True)
    return any(b is not None and abs(largest(x)) * 2**b >= _RANDOM_FROM for x, b in pairs)


def fault_in(step: Step, numbers: Sequence[Array]) -> Finding | None:
    rule = RULES[step.name]
    if rule.bounds is not None:
        low, high, problem = rule.bounds(*step.parameters)
        noise = min(0.25, 2.0 ** (5 - min(step.bits, 20)))  # rounding can push a zero below zero
        values = rule.bounded(*numbers)
        if (outside := (values < low - noise) | (values > high + noise)).any():
            value = largest(values[outside])
            return place_of(step).finding("domain", value, (low, high), problem, rule.remedy)
    # No result of a product exceeds that of its operands' norms, which is far quicker to find.
    if rule.is_product and math.prod(np.vdot(x, x) + 1 for x in numbers) < step.limit**2:
        return None
    if abs(value := largest(result_of(step, numbers))) >= step.limit:
        finding = place_of(step).overflow(value, step.limit, step.precision, 1 + (step.room < 62))
        if step.room < 62:
            return replace(finding, problem="it overflows the narrower range of a model's layer")
        return finding
    for each, bits in zip(numbers, step.operand_bits, strict=True):
        if bits and step.room < 63 and abs(value := largest(each)) >= 2.0 ** (62 - bits):
            return place_of(step).overflow(value, 2.0 ** (62 - bits), step.precision)
    return None

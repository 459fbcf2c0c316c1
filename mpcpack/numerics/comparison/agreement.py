"""Measures how far one run's results are from another's."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from mpcpack.numerics.comparison.program import Outcome
from mpcpack.numerics.ranges.approximations import APPROXIMATIONS, FAR_OFF, RELATIVE_TOLERANCE
from mpcpack.numerics.ranges.range_log import MANY


@dataclass(frozen=True)
class Tolerance:
    """An error of `atol + rtol * abs(plain)` is allowed, as in `torch.allclose`."""

    atol: float
    rtol: float

    def __post_init__(self) -> None:
        if not (self.atol >= 0 and self.rtol >= 0):
            raise ValueError(f"A tolerance cannot be negative: {self}.")

    def __str__(self) -> str:
        return f"atol={self.atol:.3g}, rtol={self.rtol:.3g}"


def default_tolerance(precision: int, approximations: Iterable[str]) -> Tolerance:
    """Half of the fractional bits, plus what approximations may be off by inside their domains."""
    noise = 2 ** (-precision / 2)
    allowances = [APPROXIMATIONS[name].absolute_tolerance for name in approximations]
    return Tolerance(
        noise + max(allowances, default=0), noise + RELATIVE_TOLERANCE * any(allowances)
    )


def as_numbers(value: Any) -> torch.Tensor | None:
    if isinstance(value, numpy.ndarray | numbers.Real):
        value = torch.tensor(numpy.array(value, dtype=numpy.float64))
    return value.double() if torch.is_tensor(value) else None


def _shapes(outcome: Outcome) -> dict[str, Any]:
    numeric = {name: as_numbers(value) for name, value in outcome.leaves().items()}
    return {name: value if value is None else tuple(value.shape) for name, value in numeric.items()}


def difference_in_form(plain: Outcome, other: Outcome) -> str | None:
    """Says why two outcomes cannot be compared number by number, if they cannot."""
    expected, got = _shapes(plain), _shapes(other)
    if expected.keys() != got.keys():
        return f"plaintext gives {', '.join(expected)}, but CrypTen gives {', '.join(got)}"
    for name, shape in expected.items():
        if shape != got[name]:
            return f"{name} has shape {shape} in plaintext, but {got[name]} in CrypTen"
        if shape is None and (left := plain.leaves()[name]) != (right := other.leaves()[name]):
            return f"{name} is {left!r} in plaintext, but {right!r} in CrypTen"
    return None


@dataclass(frozen=True)
class Deviation:
    """One result's errors, element by element."""

    name: str
    plain: torch.Tensor
    other: torch.Tensor

    @property
    def errors(self) -> torch.Tensor:
        return (self.other - self.plain).abs().nan_to_num(nan=math.inf, posinf=math.inf)

    def excess(self, tolerance: Tolerance) -> torch.Tensor:
        """The errors as multiples of the tolerance."""
        ratio = self.errors / (tolerance.atol + tolerance.rtol * self.plain.abs())
        return torch.where(self.errors == 0, 0, ratio.nan_to_num(nan=math.inf, posinf=math.inf))

    @property
    def is_far_off(self) -> bool:
        """Wrong by more than noise and approximations inside their domains can explain."""
        as_a_whole = self.errors.max() > RELATIVE_TOLERANCE * self.plain.abs().max()
        return bool(as_a_whole or self.excess(Tolerance(FAR_OFF, RELATIVE_TOLERANCE)).max() > 1)

    @property
    def has_vanished_values(self) -> bool:
        vanished = (self.other == 0) & (self.plain != 0)
        return bool(vanished.double().mean() >= MANY)


def deviations(plain: Outcome, other: Outcome) -> list[Deviation]:
    """One for each result that is not empty, and that has the same shape in both."""
    others = other.leaves()
    pairs = [
        (name, as_numbers(v), as_numbers(others.get(name))) for name, v in plain.leaves().items()
    ]
    return [
        Deviation(name, left, right)
        for name, left, right in pairs
        if left is not None and right is not None and left.shape == right.shape and left.numel()
    ]


def largest_error(plain: Outcome, other: Outcome) -> float:
    if difference_in_form(plain, other):
        return math.inf
    return max((each.errors.max().item() for each in deviations(plain, other)), default=0.0)


def largest_excess(plain: Outcome, other: Outcome, tolerance: Tolerance) -> float:
    if difference_in_form(plain, other):
        return math.inf
    excesses = (each.excess(tolerance).max().item() for each in deviations(plain, other))
    return max(excesses, default=0.0)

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


def _as_numbers(value: Any) -> torch.Tensor | None:
    if isinstance(value, numpy.ndarray | numbers.Real):
        value = torch.tensor(numpy.array(value, dtype=numpy.float64))
    return value.double() if torch.is_tensor(value) else None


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


class Gap:
    """`deviations` has each result that is not empty, and that has the same shape in both runs."""

    def __init__(self, plain: Outcome, other: Outcome) -> None:
        expected, got = plain.leaves(), other.leaves()
        self.deviations: list[Deviation] = []
        differences = []
        if expected.keys() != got.keys():
            names = ", ".join(expected), ", ".join(got)
            differences.append("plaintext gives {}, but CrypTen gives {}".format(*names))
        for name, value in expected.items():
            left, right = _as_numbers(value), _as_numbers(own := got.get(name))
            shape, its = (x if x is None else tuple(x.shape) for x in (left, right))
            if shape != its:
                differences.append(f"{name} has shape {shape} in plaintext, but {its} in CrypTen")
            elif left is not None and right is not None and left.numel():
                self.deviations.append(Deviation(name, left, right))
            elif left is None and value != own:
                differences.append(f"{name} is {value!r} in plaintext, but {own!r} in CrypTen")
        # Why the two cannot be compared number by number, if they cannot.
        self.in_form = next(iter(differences), None)

    def _largest(self, each: Iterable[torch.Tensor]) -> float:
        return math.inf if self.in_form else max((x.max().item() for x in each), default=0.0)

    @property
    def error(self) -> float:
        return self._largest(each.errors for each in self.deviations)

    def excess(self, tolerance: Tolerance) -> float:
        return self._largest(each.excess(tolerance) for each in self.deviations)

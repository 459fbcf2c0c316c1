"""Judges the values that operations saw, and keeps their ranges and findings."""

import math
from dataclasses import dataclass, field

import torch

from mpcpack.numerics.ranges import findings
from mpcpack.numerics.ranges.domains import RELATIVE_TOLERANCE, Probe, measure_domain
from mpcpack.numerics.ranges.records import CallSite, Finding, Range
from mpcpack.secret.values import INFINITY

# Below this many steps of the precision, rounding changes a value by more than 5%.
_FEW_STEPS = 20
# Any large tensor has a few values near zero. Losing this share of its values is a sign.
MANY = 0.1
# An absolute error that neither noise nor an approximation inside its domain explains.
FAR_OFF = 0.05


@dataclass
class _Risk:
    expected_failures: float = 0.0
    largest: float = 0.0
    precision: int = 0


@dataclass
class RangeLog:
    world_size: int
    ranges: dict[CallSite, Range] = field(default_factory=dict)
    approximations: set[str] = field(default_factory=set)
    # Losses of precision that are only to blame if the result turns out wrong.
    suspects: dict[CallSite, Finding] = field(default_factory=dict)
    interpolates: bool = False
    encrypts: bool = False
    expected_failures: float = 0.0
    _found: dict[CallSite, Finding] = field(default_factory=dict)
    _risks: dict[CallSite, _Risk] = field(default_factory=dict)
    # Once an operation has produced nonsense, later ones would be blamed for their input.
    spoiled: bool = False

    @property
    def truncation_probability(self) -> float:
        return -math.expm1(-self.expected_failures)

    @property
    def findings(self) -> list[Finding]:
        found = list(self._found.values())
        expected = sum(risk.expected_failures for risk in self._risks.values())
        if -math.expm1(-expected) >= findings.LIKELY:
            place, risk = max(self._risks.items(), key=lambda item: item[1].expected_failures)
            found.append(
                findings.likely_truncation_failure(
                    place, risk.largest, expected, risk.precision, self.world_size
                )
            )
        return found

    def _extend(
        self,
        place: CallSite,
        values: torch.Tensor | None,
        valid: tuple[float, float] | None,
        headroom: float,
    ) -> None:
        low, high, calls = math.inf, -math.inf, 0
        if values is not None:
            low, high, calls = values.min().item(), values.max().item(), 1
        if seen := self.ranges.get(place):
            low, high, calls = min(low, seen.low), max(high, seen.high), seen.calls + calls
            if seen.headroom <= headroom:
                valid, headroom = seen.valid, seen.headroom
        self.ranges[place] = Range(
            place.operation, place.site, place.layer, low, high, valid, headroom, calls
        )

    def approximated(self, place: CallSite, probe: Probe, values: torch.Tensor) -> None:
        if not (values := values.flatten()).numel():
            return
        self.approximations.add(probe.name)
        domain = measure_domain(probe)
        self._extend(place, values, domain.nearest(values.max().item()), domain.headroom(values))
        if not self.spoiled and not domain.contains(values).all():
            self._found[place] = findings.outside_domain(place, probe, values)
            self.spoiled = True

    def stored(
        self, place: CallSite, values: torch.Tensor, scale: float, precision: int, *, inner: bool
    ) -> None:
        """Records values that have to fit the ring once multiplied by `scale`.

        The inner values of a composite operation limit its headroom, but are not its range.
        """
        if not values.numel():
            return
        limit = findings.RING / 2 / scale
        largest = _largest(values)
        size = math.inf if math.isnan(largest) else abs(largest)
        headroom = math.log2(limit) - math.log2(size) if size else math.inf
        self._extend(place, None if inner and size < limit else values, (-limit, limit), headroom)
        if size >= limit and not self.spoiled:
            self._found[place] = findings.overflow(place, largest, scale, precision)
            self.spoiled = True

    def returned(self, place: CallSite, values: torch.Tensor) -> None:
        """Records the result of a composite operation, if it did any arithmetic."""
        if place in self.ranges and values.numel():
            self._extend(place, values, None, math.inf)

    def rounded(
        self, place: CallSite, what: str, values: torch.Tensor, precision: int, *, vital: bool
    ) -> None:
        """Records values that are rounded to `precision`. Losing all of a vital one is a fault."""
        if self.spoiled or place in self._found:
            return
        steps = values * 2.0**precision
        if steps.eq(steps.round()).all():
            return
        largest = _largest(values)
        lost = (steps != 0) & (steps.abs() < 1)
        if vital and abs(largest) * 2**precision < 1:
            self._found[place] = findings.below_precision(place, what, largest, precision)
        elif abs(largest) * 2**precision < _FEW_STEPS:
            self._suspect(findings.below_precision(place, what, largest, precision), place)
        elif lost.sum() >= MANY * steps.count_nonzero():
            value = _largest(values[lost])
            self._suspect(findings.below_precision(place, what, value, precision), place)

    def divided(
        self,
        place: CallSite,
        dividend: torch.Tensor,
        divisor: torch.Tensor,
        quotient: torch.Tensor,
        precision: int,
    ) -> None:
        """A large dividend magnifies the error that a reciprocal may have inside its domain."""
        if self.spoiled:
            return
        exact = dividend / divisor
        wrong = (quotient - exact).abs() > FAR_OFF + RELATIVE_TOLERANCE * exact.abs()
        if wrong.any():
            largest = _largest(divisor.expand_as(wrong)[wrong])
            self._suspect(findings.coarse_reciprocal(place, largest, precision), place)

    def applied(self, place: CallSite, gradient: torch.Tensor) -> None:
        """Records a gradient that meets the default threshold of `update_parameters`."""
        if not self.spoiled and gradient.abs().ge(findings.GRAD_THRESHOLD).any():
            self._found.setdefault(place, findings.dropped_gradient(place, _largest(gradient)))

    def differed(
        self, place: CallSite, values: torch.Tensor, exact: torch.Tensor, precision: int
    ) -> None:
        """Records the result of one of torch's functions beside torch's own."""
        if self.spoiled or not exact.numel():
            return
        # An infinity is meant to become a large number, as in a mask for attention.
        held = torch.where(exact.isinf() & (values * exact.sign() > INFINITY / 2), values, exact)
        size = held.nan_to_num(0, 0, 0).abs()
        allowed = FAR_OFF + RELATIVE_TOLERANCE * size + 2.0**-precision * size.max()
        if (wrong := ~((values - held).abs() <= allowed)).any():
            self._found[place] = findings.unlike_torch(place, values[wrong], exact[wrong])
            self.spoiled = True
        else:
            self.rounded(place, "result", held, precision, vital=False)

    def rejected(self, place: CallSite, error: Exception) -> None:
        """Records that torch raises for the values that a call got in secret."""
        if not self.spoiled:
            self._found[place] = findings.rejected_by_torch(place, error)
            self.spoiled = True

    def _suspect(self, finding: Finding, place: CallSite) -> None:
        self.suspects.setdefault(place, finding)

    def truncated(
        self, place: CallSite, ring_values: torch.Tensor, scale: float, bits: int
    ) -> None:
        """Records integers about to be divided, which then stand for a value times `scale`.

        Dividing fails when a uniform share and the value add up across the end of the ring. With
        more parties the protocol counts all wraps but this one, so the chance is the same.
        """
        if self.world_size == 1 or not ring_values.numel():
            return
        expected = ring_values.abs().sum().item() / findings.RING
        self.expected_failures += expected
        if not self.spoiled:
            risk = self._risks.setdefault(place, _Risk(precision=bits))
            risk.expected_failures += expected
            risk.largest = max(risk.largest, _largest(ring_values) / scale, key=abs)


def _largest(values: torch.Tensor) -> float:
    """The value furthest from zero."""
    return max(values.max().item(), values.min().item(), key=abs)

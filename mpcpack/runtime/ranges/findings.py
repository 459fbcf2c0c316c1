"""What the range checks report."""

import math
from dataclasses import dataclass
from typing import Literal

from mpcpack.wire.sites import UNKNOWN_SITE, Site

PRECISION = "encoder.precision_bits"

Kind = Literal["domain", "magnification", "overflow", "precision", "truncation"]
Interval = tuple[float, float]


def interval_text(interval: Interval | None) -> str:
    return "-" if interval is None else f"[{interval[0]:.4g}, {interval[1]:.4g}]"


@dataclass(frozen=True)
class CallSite:
    """An operation, the user's line that ran it, and the model layer that it was in."""

    operation: str
    site: Site
    layer: str | None

    @property
    def where(self) -> str:
        line = "" if self.site == UNKNOWN_SITE else str(self.site)
        layer = f"layer {self.layer}" if self.layer else ""
        return ", ".join(filter(None, [layer, line])) or "the input"

    def finding(
        self, kind: Kind, value: float, valid: Interval | None, problem: str, remedy: str
    ) -> "Finding":
        return Finding(self.operation, self.site, self.layer, kind, value, valid, problem, remedy)

    def overflow(self, value: float, limit: float, bits: int, cost: int = 1) -> "Finding":
        """Each of the `bits` fractional bits divides the limit by 2^`cost`."""
        remedy = "Scale the operands down first, as in thousands"
        if 0 < (fewer := bits - 1 - math.log2(abs(value) / limit) // cost) < bits:
            remedy += f", or run with config={ ({PRECISION: int(fewer)}) }"
        problem = "it overflows the 64-bit ring"
        return self.finding("overflow", value, (-limit, limit), problem, remedy + ".")


@dataclass(frozen=True)
class Finding(CallSite):
    """An operation that went wrong, or is likely to. `probability` is set for truncation."""

    kind: Kind
    value: float
    valid: Interval | None
    problem: str
    remedy: str
    probability: float | None = None

    def __str__(self) -> str:
        lines = [
            f"{self.operation} at {self.where}: {self.problem}",
            self.site.source and f"    {self.site.source}",
            f"  value seen:  {self.value:.6g}",
            self.valid and f"  valid range: {interval_text(self.valid)}",
            f"  remedy:      {self.remedy}",
        ]
        return "\n".join(filter(None, lines))

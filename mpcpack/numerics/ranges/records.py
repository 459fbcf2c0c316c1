"""What the range checks report."""

from dataclasses import dataclass
from typing import Literal

from mpcpack.wire.sites import UNKNOWN_SITE, Site

Kind = Literal["domain", "magnification", "overflow", "precision", "truncation"]


def interval_text(interval: tuple[float, float] | None) -> str:
    return "none" if interval is None else f"[{interval[0]:.4g}, {interval[1]:.4g}]"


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


@dataclass(frozen=True)
class Range(CallSite):
    """The values that one operation saw, over all of its calls.

    `low` and `high` bound an approximation's input, and any other operation's result. `headroom`
    is the number of bits between them and the edge of `valid`; it is negative beyond the edge.
    """

    low: float
    high: float
    valid: tuple[float, float] | None
    headroom: float
    calls: int


@dataclass(frozen=True)
class Finding(CallSite):
    """An operation that went wrong, or is likely to.

    `valid` is None if the operation is accurate nowhere. `probability` is set for truncation.
    """

    kind: Kind
    value: float
    valid: tuple[float, float] | None
    problem: str
    remedy: str
    probability: float | None = None

    def __str__(self) -> str:
        lines = [
            f"{self.operation} at {self.where}: {self.problem}",
            self.site.source and f"    {self.site.source}",
            f"  value seen:  {self.value:.6g}",
            f"  valid range: {interval_text(self.valid)}",
            f"  remedy:      {self.remedy}",
        ]
        return "\n".join(filter(None, lines))

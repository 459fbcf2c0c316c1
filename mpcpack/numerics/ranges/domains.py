"""Measures where each of CrypTen's approximations holds, under the settings in force."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import torch
from crypten.mpc import MPCTensor

from mpcpack.models.operators import OPERATORS
from mpcpack.numerics.settings import PRECISION, Settings
from mpcpack.numerics.simulation.simulator import simulating

RELATIVE_TOLERANCE = 0.06


class Approximation(NamedTuple):
    exact: Callable[[torch.Tensor], torch.Tensor]
    absolute_tolerance: float
    settings: tuple[str, ...]  # those that govern its accuracy
    advice: str  # the way out where no setting helps


def _sqrt(values: torch.Tensor) -> torch.Tensor:
    # Truncation noise can push a true zero, such as a variance, just below zero.
    return torch.where(values > -1e-4, values.clamp(min=0), values).sqrt()


def _cossin(values: torch.Tensor) -> torch.Tensor:
    return torch.stack([values.cos(), values.sin()])


_EXP = "functions.exp_iterations"
_LOG = (_EXP, "functions.log_iterations", "functions.log_exp_iterations")
_ROOT = (_EXP, "functions.sqrt_nr_iters")
_TRIG = ("functions.trig_iterations",)
_WHOLE_TURNS = "Subtract whole turns from the angle first"
_CLAMP = "Clamp the input first, as in x.hardtanh(-{0}, {0}): the function is flat beyond that"

APPROXIMATIONS = {
    "exp": Approximation(
        torch.exp, 0.01, (_EXP,), "Subtract the maximum first, and clamp very negative values"
    ),
    "log": Approximation(
        torch.log, 0.02, _LOG, "Rescale with a public c: log(x) = log(x / c) + log(c)"
    ),
    "reciprocal": Approximation(
        torch.reciprocal,
        0.002,
        (_EXP, "functions.reciprocal_nr_iters"),
        "Rescale with a public c: 1 / x = (1 / (x / c)) / c",
    ),
    "sqrt": Approximation(
        _sqrt, 0.01, _ROOT, "Rescale with a public c: sqrt(x) = sqrt(x / c) * sqrt(c)"
    ),
    "inv_sqrt": Approximation(
        torch.rsqrt,
        0.002,
        _ROOT,
        "Rescale with a public c: 1 / sqrt(x) = inv_sqrt(x / c) / sqrt(c)",
    ),
    "sigmoid": Approximation(torch.sigmoid, 0.01, (_EXP,), _CLAMP.format(16)),
    "tanh": Approximation(torch.tanh, 0.01, (_EXP,), _CLAMP.format(8)),
    "erf": Approximation(
        torch.erf,
        0.01,
        ("functions.erf_iterations",),
        "Use tanh(1.129 * x + 0.101 * x * x * x), or a model from mpcpack.convert()",
    ),
    "cos": Approximation(torch.cos, 0.05, _TRIG, _WHOLE_TURNS),
    "sin": Approximation(torch.sin, 0.05, _TRIG, _WHOLE_TURNS),
    "cossin": Approximation(_cossin, 0.05, _TRIG, _WHOLE_TURNS),
}
# These are log(100 x) - log(100) and 64 / (64 x), so they carry those functions' errors.
IN_01 = "(input_in_01)"
APPROXIMATIONS["log" + IN_01] = APPROXIMATIONS["log"]._replace(absolute_tolerance=0.15)
APPROXIMATIONS["reciprocal" + IN_01] = APPROXIMATIONS["reciprocal"]._replace(absolute_tolerance=0.1)
# Converted models have operators of their own, under ONNX's names. No iteration count governs them.
for _name in ("Exp", "Log", "Sqrt", "Reciprocal"):
    APPROXIMATIONS[_name] = APPROXIMATIONS[_name.lower()]._replace(settings=())
for _name in ("Sin", "Cos"):
    APPROXIMATIONS[_name] = Approximation(getattr(torch, _name.lower()), 0.01, (), _WHOLE_TURNS)

_POINTS_PER_OCTAVE = 32
_OCTAVES = 62
_DRAWS = 8  # of truncation noise, at each point


@dataclass(frozen=True)
class Domain:
    """The closed intervals on which an approximation is accurate."""

    intervals: tuple[tuple[float, float], ...]

    def contains(self, values: torch.Tensor) -> torch.Tensor:
        inside = torch.zeros(values.shape, dtype=torch.bool)
        for low, high in self.intervals:
            inside |= (values >= low) & (values <= high)
        return inside

    def nearest(self, value: float) -> tuple[float, float] | None:
        def distance(interval: tuple[float, float]) -> tuple[float, float]:
            gap = max(interval[0] - value, value - interval[1], 0)
            ratios = [abs(math.log(value / edge)) for edge in interval if value * edge > 0]
            return min(ratios, default=math.inf) if gap else 0, gap

        return min(self.intervals, key=distance, default=None)

    def headroom(self, values: torch.Tensor) -> float:
        """How many times all values can be doubled, or halved, and stay inside."""
        inside = self.contains(values)
        outside = not inside.all()
        values = values[~inside] if outside else values[values != 0]
        bits = torch.full(values.shape, math.inf, dtype=torch.float64)
        for edge in {edge for interval in self.intervals for edge in interval} - {0.0}:
            # Values of the other sign never meet this edge, and come out as NaN.
            bits = bits.fmin((values / edge).log2().abs())
        if outside:
            return -bits.max().item()
        return bits.min().item() if len(bits) else math.inf


@dataclass(frozen=True)
class Probe:
    """One approximation, with everything that its accuracy depends on."""

    name: str
    settings: tuple[tuple[str, Any], ...]
    world_size: int
    own_precision: int | None = None  # the operand's, where it is not the configured one

    @property
    def precision(self) -> int:
        return dict(self.settings)[PRECISION] if self.own_precision is None else self.own_precision

    def _apply(self, secret: Any) -> Any:
        if self.name in OPERATORS:
            return OPERATORS[self.name].function(secret)
        method = getattr(secret, self.name.removesuffix(IN_01))
        return method(input_in_01=True) if self.name.endswith(IN_01) else method()

    def under(self, settings: Settings) -> "Probe":
        return replace(self, settings=tuple(settings.items()))

    def excess(self, points: torch.Tensor) -> torch.Tensor:
        """The error at each point, noise included, as a multiple of the tolerance."""
        approximation = APPROXIMATIONS[self.name]
        settings = dict(self.settings) | {"debug.validation_mode": False}
        shares = (points * 2**self.precision).long().repeat(_DRAWS, 1)
        with simulating(settings, self.world_size):
            results = self._apply(MPCTensor.from_shares(shares, self.precision))
        parts = results if isinstance(results, tuple) else (results,)
        seen = torch.stack([part.share.double() / part.encoder.scale for part in parts])
        exact = approximation.exact(points)
        error = (seen.mean(dim=1) - exact).abs() + seen.std(dim=1)
        allowed = approximation.absolute_tolerance + RELATIVE_TOLERANCE * exact.abs()
        return (error / allowed).nan_to_num(nan=math.inf, posinf=math.inf).amax(dim=0)


def _grid(precision: int) -> torch.Tensor:
    steps = torch.arange(_OCTAVES * _POINTS_PER_OCTAVE + 1, dtype=torch.float64)
    positive = (steps / _POINTS_PER_OCTAVE).exp2().round().unique() / 2**precision
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive])


@lru_cache(maxsize=512)
def measure_domain(probe: Probe) -> Domain:
    points = _grid(probe.precision)
    # Near an edge, noise decides single points; a majority of neighbours gives one clean edge.
    excess = probe.excess(points)
    padded = torch.cat([excess[:1].repeat(4), excess, excess[-1:].repeat(4)])
    accurate = (padded.unfold(0, 9, 1).median(dim=1).values <= 1) & (excess <= 2)
    intervals = []
    for is_accurate, run in groupby(zip(accurate.tolist(), points.tolist(), strict=True), _first):
        values = [value for _, value in run]
        # A short run is an accident, such as a diverging series that crosses the true curve.
        if is_accurate and (len(values) > _POINTS_PER_OCTAVE // 2 or 0.0 in values):
            intervals.append((values[0], values[-1]))
    return Domain(tuple(intervals))


def _first(pair: tuple[bool, float]) -> bool:
    return pair[0]

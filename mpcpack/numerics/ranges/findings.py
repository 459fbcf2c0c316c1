"""Words each kind of fault, and works out its remedy."""

import math
from dataclasses import astuple

import torch

from mpcpack.numerics.comparison.tuning import MOST_BITS, finer_precisions, tune_iterations
from mpcpack.numerics.ranges.domains import (
    APPROXIMATIONS,
    RELATIVE_TOLERANCE,
    Probe,
    measure_domain,
)
from mpcpack.numerics.ranges.records import CallSite, Finding, Kind
from mpcpack.numerics.settings import PRECISION, Settings

RING = 2.0**64

# A run that fails this often, or more, gets a finding.
LIKELY = 0.01
GRAD_THRESHOLD = 100


def _finding(
    place: CallSite,
    kind: Kind,
    value: float,
    valid: tuple[float, float] | None,
    problem: str,
    remedy: str,
    probability: float | None = None,
) -> Finding:
    operation, site, layer = astuple(place)
    return Finding(operation, site, layer, kind, value, valid, problem, remedy, probability)


def _settings_that_cover(probe: Probe, values: torch.Tensor) -> Settings | None:
    approximation = APPROXIMATIONS[probe.name]
    if not approximation.exact(values).isfinite().all():
        return None
    ordered = values.unique()
    sample = ordered[torch.linspace(0, len(ordered) - 1, 16).round().long()]
    # The neighbours make the domain reach a little beyond the values themselves.
    points = torch.cat([sample * 0.96, sample, sample * 1.04])

    def excess(settings: Settings) -> float:
        return probe.under(settings).excess(points).max().item()

    base = dict(probe.settings)
    for start in finer_precisions(base, step=4)[:3]:
        trial = tune_iterations(start, approximation.settings, excess)
        if trial.excess <= 1 and measure_domain(probe.under(trial.settings)).contains(values).all():
            return trial.changes(base)
    return None


def outside_domain(place: CallSite, probe: Probe, values: torch.Tensor) -> Finding:
    domain = measure_domain(probe)
    approximation = APPROXIMATIONS[probe.name]
    outside = values[~domain.contains(values)]
    worst = min(outside.min(), outside.max(), key=lambda end: domain.headroom(end.reshape(1)))
    undefined = not approximation.exact(worst).isfinite().all() and worst <= 0
    if undefined:
        remedy = f"{probe.name} is undefined there. Shift or mask the input first."
    elif changes := _settings_that_cover(probe, values):
        remedy = f"Run with config={changes}. Or: {approximation.advice}."
    else:
        remedy = f"No setting that was tried covers these values. {approximation.advice}."
    problem = f"{len(outside)} of {len(values)} values are outside the approximation's domain"
    return _finding(place, "domain", worst.item(), domain.nearest(worst.item()), problem, remedy)


def unlike_torch(place: CallSite, values: torch.Tensor, exact: torch.Tensor) -> Finding:
    problem = f"it gives {values[0]:.6g} where torch gives {exact[0]:.6g}"
    remedy = "Rescale the operands, so that they and the result are nearer to 1."
    if not exact[0].isfinite():
        remedy = "A secret is always a finite number. Shift or mask the input first."
    return _finding(place, "domain", values[0].item(), None, problem, remedy)


def rejected_by_torch(place: CallSite, error: Exception) -> Finding:
    remedy = "No error can depend on a secret, so the result is nonsense. Clamp or mask the input."
    return _finding(place, "domain", math.nan, None, f"torch refuses these values: {error}", remedy)


def overflow(place: CallSite, value: float, scale: float, precision: int) -> Finding:
    """`scale` is what the value is multiplied by in the ring: for a product, both scales."""
    limit = RING / 2 / scale
    if not math.isfinite(value):
        remedy = "Fixed point has no infinity and no NaN. Use a large finite number, such as 1e4."
    else:
        remedy = "Scale the operands down first."
        spare = math.log2(RING * LIKELY / 16 / abs(value))  # room for truncation to succeed too
        bits = math.floor(spare / 2 if scale > 2**precision else spare)
        if 0 < bits < precision:
            remedy = f"Scale the operands down first, or run with config={ ({PRECISION: bits}) }."
    problem = "the result overflows the 64-bit ring"
    return _finding(place, "overflow", value, (-limit, limit), problem, remedy)


def below_precision(place: CallSite, what: str, value: float, precision: int) -> Finding:
    bits = math.ceil(-math.log2(abs(value))) + 5
    remedy = "Scale the values up first"
    if bits <= MOST_BITS:
        remedy += f", or run with config={ ({PRECISION: bits}) }"
    if what == "factor":
        remedy += f". Dividing by the integer {round(1 / value)} loses nothing of the factor"
    problem = f"the {what} is below the precision of {precision} fractional bits, and is lost"
    valid = (2.0**-precision, RING / 2 / 2**precision)
    return _finding(place, "precision", value, valid, problem, remedy + ".")


def coarse_reciprocal(place: CallSite, divisor: float, precision: int) -> Finding:
    # Newton's step squares 1 / x, and one unit lost there is x * x units of the quotient's size.
    limit = math.sqrt(RELATIVE_TOLERANCE * 2**precision)
    problem = "the divisor's reciprocal has too few correct digits for a dividend of this size"
    remedy = "Divide both by a public constant first, so that the divisor is near 1."
    return _finding(place, "precision", divisor, (-limit, limit), problem, remedy)


def dropped_gradient(place: CallSite, value: float) -> Finding:
    problem = f"CrypTen takes no step where a gradient is {GRAD_THRESHOLD} or more in size"
    remedy = 'Pass grad_threshold=None, or use crypten.optim.SGD or engine="native".'
    return _finding(place, "domain", value, (-GRAD_THRESHOLD, GRAD_THRESHOLD), problem, remedy)


def likely_truncation_failure(
    place: CallSite, value: float, expected_failures: float, precision: int, world_size: int
) -> Finding:
    probability = -math.expm1(-expected_failures)
    too_large = expected_failures / LIKELY
    bits = precision - math.ceil(math.log(too_large * 10, 4))
    remedy = "Scale the operands down first"
    if bits > 0:
        remedy += f", or run with config={ ({PRECISION: bits}) }"
    problem = (
        f"truncation fails with probability {probability:.2g} per run with {world_size} parties, "
        "and a failure gives a huge error"
    )
    limit = abs(value) / too_large
    return _finding(place, "truncation", value, (-limit, limit), problem, remedy + ".", probability)

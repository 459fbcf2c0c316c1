"""Where the shares meet: repeats each call in torch, and logs what differs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from mpcpack.numerics.comparison.floats import Lenient
from mpcpack.numerics.ranges.approximations import APPROXIMATIONS, FAR_OFF, RELATIVE_TOLERANCE
from mpcpack.numerics.ranges.range_log import FEW_UNITS, RangeLog, Traced, below_precision
from mpcpack.packing.nested import leaves, map_leaves
from mpcpack.runtime.ranges import rules
from mpcpack.runtime.ranges.findings import CallSite, Finding
from mpcpack.runtime.ranges.referee import Share
from mpcpack.runtime.ranges.rules import Array, Step, largest
from mpcpack.secret.publics import INFINITY

Repeat = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def _numbers(value: Any) -> Array:
    if isinstance(value, Share):
        return np.asarray(value.elements * 2.0**-value.bits)
    return np.array(value.double().numpy() if torch.is_tensor(value) else value, np.float64)


def _in_torch(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """In float64, unless the call names a dtype, which may presume those of its operands."""
    keeps_dtypes = any(type(each) is torch.dtype for each in (*args, *kwargs.values()))

    def operand(value: Any) -> Any:
        if not isinstance(value, Share | torch.Tensor):
            return value
        x = torch.from_numpy(_numbers(value)) if isinstance(value, Share) else value
        if not value.dtype.is_floating_point:
            return (x.round() if x.is_floating_point() else x).to(value.dtype, copy=True)
        return x.to(value.dtype if keeps_dtypes else torch.float64, copy=True)

    args, kwargs = map_leaves(operand, (args, kwargs))
    with torch.no_grad(), Lenient():
        return list(leaves(function(*args, **kwargs)))


@dataclass
class _Call:
    place: CallSite
    given: list[Array]
    vital: bool  # whether it is a fault if all of the result is rounded away
    exact: list[Any] = field(default_factory=list)
    refusal: Finding | None = None
    approximations: list[str] = field(default_factory=list)
    divisor: float = 0  # the most that CrypTen's own truncation has divided by


class Examiner(RangeLog):
    """Its public methods are the entries that `monitor` makes, once their shares are added up."""

    def __init__(self, approximates: bool, traces: bool) -> None:
        super().__init__([] if traces else None)
        self._approximates = approximates
        self._call: _Call | None = None

    def step(self, step: Step, operands: Sequence[Any], may_be_masks: bool) -> None:
        arrays = [x.elements if isinstance(x, Share) else x for x in operands]
        numbers = rules.decoded(step, arrays)
        if (self._call and self._call.refusal) or (may_be_masks and rules.is_masked(step, numbers)):
            return
        place = self._call.place if self._call else rules.place_of(step)
        self.bounded(place, exact := rules.result_of(step, numbers), step.limit)
        if finding := rules.fault_in(step, numbers):
            self.add(replace(finding, operation=place.operation))
        if self._call is None:
            self.saw(Traced(place, exact, exact, numbers), exact)
            self.rounded(place, "result", exact, step.bits, vital=False)

    def encrypt(self, place: CallSite, floats: Share, vital: bool) -> None:
        values, scale = floats.elements.view(np.float64), 2.0**floats.bits
        if np.isfinite(values).all():
            self.saw(Traced(place, np.round(values * scale) / scale, values, []), values)
            self.bounded(place, values, 2.0**63 / scale)
            self.rounded(place, "input", values, floats.bits, vital)

    def update(self, place: CallSite, gradient: Share) -> None:
        if abs(value := largest(_numbers(gradient))) >= 100:
            problem = "CrypTen takes no step where a gradient is 100 or more in size"
            remedy = "Pass grad_threshold=None, or use crypten.optim.SGD."
            self.add(place.finding("domain", value, (-100, 100), problem, remedy))

    def begin(self, place: CallSite, repeat: Repeat | None, given: list[Any], vital: bool) -> None:
        self._call = _Call(place, list(map(_numbers, given)), vital)
        try:
            self._call.exact = _in_torch(*repeat) if repeat else []
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            problem, remedy = f"torch refuses these values: {error}", "Clamp or mask the input."
            self._call.refusal = place.finding("domain", math.nan, None, problem, remedy)

    def approximate(self, name: str) -> None:
        self.approximations.add(name)
        if self._call is not None:
            self._call.approximations.append(name)

    def truncate(self, divisor: float, dividend: Share | None) -> None:
        if self._call is not None:
            self._call.divisor = max(self._call.divisor, divisor)
            if dividend is not None:
                self.truncated(self._call.place, dividend.elements)

    def end(self, results: list[Share | None] | None) -> None:
        """A call without results has raised an error of its own."""
        call, self._call = self._call, None
        if call is None or results is None:
            return
        if call.refusal is not None:
            self.add(call.refusal)
        for got, wanted in zip(results, call.exact, strict=False):
            if got and torch.is_tensor(wanted) and got.elements.shape == wanted.shape:
                self._compare(call, got.bits, _numbers(got), _numbers(wanted))

    def _compare(self, call: _Call, bits: int, got: Array, exact: Array) -> None:
        place, given = call.place, call.given
        used = [APPROXIMATIONS[name] for name in call.approximations]
        # An infinity is meant to become a large number, as in a mask for attention.
        exact = np.where(np.isinf(exact) & (got * np.sign(exact) > INFINITY / 16), got, exact)
        size = np.abs(np.where(np.isfinite(exact), exact, 0))
        is_approximation = place.operation in APPROXIMATIONS
        self.saw(Traced(place, got, exact, given), given[0] if is_approximation else exact)
        limit = 2.0 ** (63 - bits) / max(call.divisor, 1)
        if not used:
            self.bounded(place, size, limit)
        allowed = used[0].absolute_tolerance if used and is_approximation else FAR_OFF
        allowed += RELATIVE_TOLERANCE * size + 2.0**-bits * (1 + size.max(initial=0))
        lost = [value for x in given[1:2] if 0 < abs(value := largest(x)) * 2**bits < FEW_UNITS]
        if not (wrong := ~(np.abs(got - exact) <= allowed)).any():
            if not (is_sum := place.operation in ("add", "sub")):
                self.rounded(place, "result", exact, bits, call.vital)
            if lost and (is_sum or (self._approximates and call.vital)):
                self.rounded(place, "operand", given[1], bits, call.vital)
        elif not used and size.max() >= limit:
            self.add(place.overflow(largest(exact), limit, bits, 1 + bool(call.divisor)))
        elif not used and lost:
            self.add(below_precision(place, "operand", lost[0], bits))
        else:
            problem = f"it gives {got[wrong][0]:.6g} where torch gives {exact[wrong][0]:.6g}"
            remedy = "Rescale the operands, so that they and the result are nearer to 1."
            if not np.isfinite(exact[wrong][0]):
                remedy = "A secret is always a finite number. Shift or mask the input first."
            elif used:
                remedy = f'{used[0].advice}. Or try Comparison.recommend(), or engine="native".'
            value = (given[0] if is_approximation else got)[wrong][0]
            self.add(place.finding("domain", float(value), None, problem, remedy))

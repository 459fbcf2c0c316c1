"""Opens every operation's operands, repeats it in torch, and logs what differs."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from traceback import walk_stack
from typing import Any

import crypten
import crypten.communicator as comm
import numpy as np
import torch
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor
from torch.utils._pytree import tree_leaves, tree_map

from mpcpack.compat.patching import Method
from mpcpack.compat.stubs import Hook, observable, observing
from mpcpack.numerics.comparison.floats import FloatTensor
from mpcpack.numerics.ranges.approximations import (
    APPROXIMATIONS,
    FAR_OFF,
    IN_01,
    RELATIVE_TOLERANCE,
)
from mpcpack.numerics.ranges.range_log import FEW_UNITS, RangeLog, below_precision
from mpcpack.numerics.settings import ENGINE, active_settings
from mpcpack.numerics.simulation.simulator import is_simulating
from mpcpack.runtime.ranges import rules
from mpcpack.runtime.ranges.findings import CallSite, Finding
from mpcpack.runtime.ranges.rules import Array, Step, largest
from mpcpack.runtime.ranges.watcher import Opener, Watcher, open_quietly
from mpcpack.secret.values import INFINITY, fraction_bits, parts
from mpcpack.torch_ops.calls import Call
from mpcpack.wire.sites import current_layer, is_library_file, tracking_layers, user_site
from mpcpack.wire.steps import refuse_between_hosts

_PRODUCTS = [name for name, rule in rules.RULES.items() if rule.is_product] + ["square"]
_METHODS = [
    *_PRODUCTS,
    *("add", "sub", "__rsub__"),
    *(name for name in APPROXIMATIONS if IN_01 not in name),
    *("avg_pool2d", "cumsum", "div", "dot", "ger", "index_add", "log_softmax", "mean", "norm"),
    *("polynomial", "pos_pow", "pow", "prod", "relu", "scatter_add", "softmax", "sum", "trace"),
    *("var", "cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits"),
    *(form.format(name) for name in ("ge", "gt", "le", "lt") for form in ("{}", "__{}__")),
]
_LAYER_FOLDERS = tuple(
    os.path.join(*name.split("."), "")
    for name in ("crypten.nn", "crypten.optim", "mpcpack.models", "mpcpack.torch_ops")
)
_REFUSALS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


def _called_by_user() -> bool:
    """False inside layers, optimizers and gradients, where tiny terms are routine."""
    for frame, _ in walk_stack(sys._getframe()):
        if not is_library_file(file := frame.f_code.co_filename):
            break
        if frame.f_code.co_name in ("backward", "step") or any(f in file for f in _LAYER_FOLDERS):
            return False
    return True


def _is_secret(value: Any) -> bool:
    return isinstance(value, MPCTensor) and value.ptype == crypten.mpc.arithmetic


def _values(operand: Any) -> Any:
    if not _is_secret(operand):
        is_real = torch.is_tensor(operand) and operand.is_floating_point()
        return operand.detach().double() if is_real else operand
    share, bits = parts(operand)
    return open_quietly(share).double() / 2**bits


def _in_torch(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
    """What torch gives for one of CrypTen's methods, and the numbers of its operands."""
    (x, *rest), named = tree_map(_values, (args, kwargs))
    operands = [each for each in (x, *rest) if isinstance(each, torch.Tensor | float)]
    with suppress(*_REFUSALS):  # CrypTen takes more than torch does
        return getattr(x.as_subclass(FloatTensor), name)(*rest, **named), operands
    return None, operands


@dataclass
class _Running:
    """The outermost operation, which is the one that its caller can change."""

    place: CallSite
    approximations: list[str] = field(default_factory=list)
    divisor: float = 0  # the most that CrypTen's own truncation has divided by


class _Monitor(Opener):
    def __init__(self, log: RangeLog) -> None:
        self.log = log
        self._running: _Running | None = None
        self._approximates = active_settings()[ENGINE] == "crypten"

    def judge(self, step: Step, numbers: list[Array], finding: Finding | None) -> None:
        place = self._running.place if self._running else rules.place_of(step)
        self.log.bounded(place, exact := rules.result_of(step, numbers), step.limit)
        if finding is not None:
            self.log.add(replace(finding, operation=place.operation), place)
        if self._running is None:
            self.log.saw(place, exact)
            self.log.traced(place, exact, exact, numbers)
            self.log.rounded(place, "result", exact, step.bits, vital=False)

    def _observe(self, name: str, run: Callable[[], Any], exact: Any, operands: list[Any]) -> Any:
        __tracebackhide__ = True
        shown = name if "." in name else name.strip("_").replace("rsub", "sub")
        self._running = running = _Running(CallSite(shown, user_site(), current_layer()))
        try:
            results = run()
        finally:
            self._running = None
        for got, wanted in zip(tree_leaves(results), tree_leaves(exact), strict=False):
            if _is_secret(got) and torch.is_tensor(wanted) and got.shape == wanted.shape:
                numbers = [np.asarray(x).astype(float) for x in (_values(got), wanted, *operands)]
                if not self.handles_shares:
                    self._compare(running, fraction_bits(got), *numbers)
        return results

    def _compare(self, call: _Running, bits: int, got: Array, exact: Array, *given: Array) -> None:
        place, log, used = call.place, self.log, [APPROXIMATIONS[n] for n in call.approximations]
        # An infinity is meant to become a large number, as in a mask for attention.
        exact = np.where(np.isinf(exact) & (got * np.sign(exact) > INFINITY / 16), got, exact)
        size = np.abs(np.where(np.isfinite(exact), exact, 0))
        is_approximation = place.operation in APPROXIMATIONS
        log.traced(place, got, exact, given)
        log.saw(place, given[0] if is_approximation else exact)
        limit = 2.0 ** (63 - bits) / max(call.divisor, 1)
        if not used:
            log.bounded(place, size, limit)
        allowed = used[0].absolute_tolerance if used and is_approximation else FAR_OFF
        allowed += RELATIVE_TOLERANCE * size + 2.0**-bits * (1 + size.max(initial=0))
        lost = [value for x in given[1:2] if 0 < abs(value := largest(x)) * 2**bits < FEW_UNITS]
        if not (wrong := ~(np.abs(got - exact) <= allowed)).any():
            vital = place.operation in _PRODUCTS and _called_by_user()
            if not (is_sum := place.operation in ("add", "sub")):
                log.rounded(place, "result", exact, bits, vital)
            if lost and (is_sum or (self._approximates and vital)):
                log.rounded(place, "operand", given[1], bits, vital)
        elif not used and size.max() >= limit:
            log.add(place.overflow(largest(exact), limit, bits, 1 + bool(call.divisor)), place)
        elif not used and lost:
            log.add(below_precision(place, "operand", lost[0], bits), place)
        else:
            problem = f"it gives {got[wrong][0]:.6g} where torch gives {exact[wrong][0]:.6g}"
            remedy = "Rescale the operands, so that they and the result are nearer to 1."
            if not np.isfinite(exact[wrong][0]):
                remedy = "A secret is always a finite number. Shift or mask the input first."
            elif used:
                remedy = f'{used[0].advice}. Or try Comparison.recommend(), or engine="native".'
            value = (given[0] if is_approximation else got)[wrong][0]
            log.add(place.finding("domain", float(value), None, problem, remedy), place)

    def method(self, name: str, method: Method) -> Method:
        def run(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._running and self._approximates and name in APPROXIMATIONS:
                used = name + IN_01 * bool(kwargs.get("input_in_01") or any(args[1:]))
                self._running.approximations.append(used)
                self.log.approximations.add(used)
            return method(*args, **kwargs)

        def watched(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if Watcher.innermost is not self or not _is_secret(args[0]):
                return method(*args, **kwargs)
            if self._running:
                return run(*args, **kwargs)
            return self._observe(
                name, partial(run, *args, **kwargs), *_in_torch(name, args, kwargs)
            )

        return watched

    def torch_call(self, run: Method) -> Method:
        def watched(call: Call) -> Any:
            __tracebackhide__ = True
            if self._running or Watcher.innermost is not self:
                return run(call)
            place, exact = CallSite(call.name, user_site(), current_layer()), None
            operands: list[Any] = []

            def opened(operand: Any) -> Any:
                operands.append(_values(operand))
                return operands[-1]

            try:
                exact = call.in_the_clear(opened)
            except _REFUSALS as error:
                problem, remedy = f"torch refuses these values: {error}", "Clamp or mask the input."
                self.log.add(place.finding("domain", math.nan, None, problem, remedy), place)
            return self._observe(call.name, partial(run, call), exact, operands)

        return watched

    def encryption(self, init: Method) -> Method:
        def watched(secret: Any, tensor: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            init(secret, tensor, *args, **kwargs)
            # The one party of a simulation shares its own value, whatever the source.
            is_source = is_simulating() or kwargs.get("src", 0) == comm.get().get_rank()
            if Watcher.innermost is self and is_source and not self._running:
                values = np.asarray(_values(tensor) if _is_secret(secret) else [], np.float64)
                place = CallSite("encrypt", user_site(), current_layer())
                if values.size and np.isfinite(values).all():
                    scale = 2.0 ** (bits := fraction_bits(secret))
                    self.log.saw(place, values)
                    self.log.traced(place, np.round(values * scale) / scale, values, [])
                    self.log.bounded(place, values, 2.0**63 / scale)
                    self.log.rounded(place, "input", values, bits, _called_by_user())

        return watched

    def truncation(self, divide: Method) -> Method:
        def watched(x: ArithmeticSharedTensor, y: Any) -> Any:
            running = self._running if Watcher.innermost is self else None
            if running and self._approximates and isinstance(y, int | float) and y % 1 == 0:
                running.divisor = max(running.divisor, abs(y))
                if comm.get().get_world_size() > 1:
                    self.log.truncated(running.place, open_quietly(x.share).numpy())
            return divide(x, y)

        return watched

    def update(self, update: Method) -> Method:
        """Unless it is given a threshold of the user's own, CrypTen drops large gradients."""

        def watched(model: Any, learning_rate: Any, *args: Any, **kwargs: Any) -> Any:
            drops = self._approximates and not (args or kwargs) and Watcher.innermost is self
            for name, weight in model.named_parameters() if drops else ():
                value = largest(_values(weight.grad).numpy()) if _is_secret(weight.grad) else 0
                if abs(value) >= 100:
                    place = CallSite("update_parameters", user_site(), name.removesuffix(".data"))
                    problem = "CrypTen takes no step where a gradient is 100 or more in size"
                    remedy = "Pass grad_threshold=None, or use crypten.optim.SGD."
                    finding = place.finding("domain", value, (-100, 100), problem, remedy)
                    self.log.add(finding, place)
            return update(model, learning_rate, *args, **kwargs)

        return watched


@contextmanager
def monitoring(traces: bool = False) -> Iterator[RangeLog]:
    """Records every operation in the block. With real parties, all of them must enter it."""
    monitor = _Monitor(RangeLog([] if traces else None))
    hooks: list[Hook] = [
        *((MPCTensor, name, partial(monitor.method, name)) for name in _METHODS),
        (MPCTensor, "__init__", monitor.encryption),
        (Call, "run", monitor.torch_call),
        (ArithmeticSharedTensor, "div_", monitor.truncation),
        (crypten.nn.Module, "update_parameters", monitor.update),
    ]
    for owner, name, _ in hooks:
        observable(owner, name)
    with tracking_layers(), monitor.watching(), observing("ranges", hooks):
        yield monitor.log


@contextmanager
def checking_ranges() -> Iterator[None]:
    """Raises AssertionError at the end of the block if an operation in it left its range.

    Every party must enter it. It opens every operand to every party, so it is for tests only.
    """
    __tracebackhide__ = True
    refuse_between_hosts("checking_ranges()", "it opens every secret to all parties")
    with monitoring() as log:
        try:
            yield
        except Exception as error:
            if log.findings:  # the likely reason for the error
                raise AssertionError("\n".join(map(str, log.findings))) from error
            raise
    if log.findings:
        raise AssertionError("\n".join(map(str, log.findings)))

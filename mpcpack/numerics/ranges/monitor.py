"""The party's half of the range checks: hands every call's shares to an `Examiner`."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from traceback import walk_stack
from typing import Any

import crypten
import crypten.communicator as comm
import numpy as np
import torch
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor

from mpcpack.compat.patching import Method
from mpcpack.compat.stubs import Hook, observable, observing
from mpcpack.numerics.comparison.floats import cryptens_method
from mpcpack.numerics.ranges.approximations import APPROXIMATIONS, IN_01
from mpcpack.numerics.ranges.examiner import Examiner
from mpcpack.numerics.settings import ENGINE, active_settings
from mpcpack.numerics.simulator import is_simulating
from mpcpack.packing.nested import leaves, map_leaves
from mpcpack.runtime.ranges.findings import CallSite
from mpcpack.runtime.ranges.referee import Entry, Share
from mpcpack.runtime.ranges.rules import RULES, Step
from mpcpack.runtime.ranges.watcher import Reporter, Watcher
from mpcpack.secret.values import parts
from mpcpack.torch_ops.calls import Call
from mpcpack.wire.sites import current_layer, is_library_file, tracking_layers, user_site
from mpcpack.wire.steps import off_the_record, refuse_between_hosts

__tracebackhide__ = True
_PRODUCTS = [name for name, rule in RULES.items() if rule.is_product] + ["square"]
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


def _called_by_user() -> bool:
    """False inside layers, optimizers and gradients, where tiny terms are routine."""
    for frame, _ in walk_stack(sys._getframe()):
        if not is_library_file(file := frame.f_code.co_filename):
            break
        if frame.f_code.co_name in ("backward", "step") or any(f in file for f in _LAYER_FOLDERS):
            return False
    return True


def _here(operation: str) -> CallSite:
    return CallSite(operation, user_site(), current_layer())


def _is_secret(value: Any) -> bool:
    return isinstance(value, MPCTensor) and value.ptype == crypten.mpc.arithmetic


def _held(value: Any, dtype: torch.dtype = torch.float64) -> Any:
    """What the examiner gets of a value."""
    if _is_secret(value):
        share, bits = parts(value)
        return Share(share.numpy(), bits, dtype)
    if isinstance(value, np.ndarray):
        return torch.tensor(value.copy())
    return value.detach() if torch.is_tensor(value) else value


class Monitor(Watcher):
    """The examiner is in the launcher. Without one, as in a simulation, each party has its own."""

    def __init__(self, traces: bool) -> None:
        self._approximates = active_settings()[ENGINE] == "crypten"
        self.log = Examiner(self._approximates, traces)
        self._is_simulating, self._running = is_simulating(), False
        self._reporter = None if self._is_simulating else Reporter.of_this_process()
        self._block = next(self._reporter.blocks) if self._reporter else 0

    def _enter(self, method: Callable[..., None], *arguments: Any) -> None:
        entry = Entry(self._block, self.log, method, arguments)
        if self._reporter is not None:
            self._reporter.enter(entry)
            return
        for share in () if self._is_simulating else entry.shares():
            with off_the_record():
                share.elements = comm.get().all_reduce(torch.tensor(share.elements)).numpy()
        method(self.log, *arguments)

    def require_no_finding(self, cause: Exception | None = None) -> None:
        reporter = self._reporter
        found = reporter.findings(self._block, waits=not cause) if reporter else self.log.findings
        if found:
            raise AssertionError("\n".join(map(str, found))) from cause

    def see(self, step: Step, operands: Sequence[torch.Tensor], result: MPCTensor) -> None:
        pairs = zip(operands, step.operand_bits, strict=True)
        held = [x.numpy() if bits is None else Share(x.numpy(), bits) for x, bits in pairs]
        self._enter(Examiner.step, step, held, self.handles_shares)

    def _observe(
        self, name: str, run: Callable[[], Any], in_torch: partial[Any] | None, given: list[Any]
    ) -> Any:
        """Around the outermost call, which is the one that its caller can change."""
        repeat = in_torch and (in_torch.func, in_torch.args, in_torch.keywords)
        vital = name in _PRODUCTS and _called_by_user()
        self._enter(Examiner.begin, _here(name), repeat, given, vital)
        self._running, held = True, None
        try:
            results = run()
            held = [_held(x) if _is_secret(x) else None for x in leaves(results)]
            return results
        finally:
            self._running = False
            self._enter(Examiner.end, held and ([] if self.handles_shares else held))

    def method(self, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            if self._approximates and name in APPROXIMATIONS:
                in_01 = kwargs.get("input_in_01") or any(args[1:])
                self._enter(Examiner.approximate, name + IN_01 if in_01 else name)
            return method(*args, **kwargs)

        if self._running or not _is_secret(args[0]):
            return run()
        held, named = map_leaves(_held, (args, kwargs))
        given = [each for each in held if isinstance(each, Share | torch.Tensor | float)]
        # Torch has nothing that stands for bits, or for the tensors that an MPCTensor holds.
        has_others = any(hasattr(each, "share") for each in leaves((held, named)))
        in_torch = None if has_others else partial(cryptens_method, name, *held, **named)
        return self._observe(name.strip("_").replace("rsub", "sub"), run, in_torch, given)

    def torch_call(self, run: Method, call: Call) -> Any:
        if self._running:
            return run(call)
        given: list[Any] = []

        def hold(tensor: Any, dtype: torch.dtype) -> Any:
            given.append(_held(tensor, dtype))
            return given[-1]

        return self._observe(call.name, partial(run, call), call.restated(hold), given)

    def encryption(self, init: Method, secret: Any, tensor: Any, *args: Any, **kwargs: Any) -> None:
        """The owner's floats go as a share of their bits, to which the other parties add zeros."""
        init(secret, tensor, *args, **kwargs)
        if not self._running and _is_secret(secret) and secret.numel():
            share, bits = parts(secret)
            values = torch.zeros(share.shape, dtype=torch.float64)
            if self._is_simulating or kwargs.get("src", 0) == comm.get().get_rank():
                values.copy_(torch.as_tensor(_held(tensor), dtype=torch.float64))
            held = Share(values.numpy().view(np.int64), bits)
            self._enter(Examiner.encrypt, _here("encrypt"), held, _called_by_user())

    def truncation(self, divide: Method, x: ArithmeticSharedTensor, y: Any) -> Any:
        if self._running and self._approximates and isinstance(y, int | float) and y % 1 == 0:
            may_fail = comm.get().get_world_size() > 1
            self._enter(Examiner.truncate, abs(y), Share(x.share.numpy(), 0) if may_fail else None)
        return divide(x, y)

    def update(self, update: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Unless it is given a threshold of the user's own, CrypTen drops large gradients."""
        drops = self._approximates and len(args) + len(kwargs) == 1
        for name, weight in model.named_parameters() if drops else ():
            if _is_secret(weight.grad):
                place = CallSite("update_parameters", user_site(), name.removesuffix(".data"))
                self._enter(Examiner.update, place, _held(weight.grad))
        return update(model, *args, **kwargs)

    def if_innermost(self, hook: Method, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(hook, original) if Watcher.innermost is self else original
        return call(*args, **kwargs)


@contextmanager
def monitoring(traces: bool = False) -> Iterator[Monitor]:
    """Records every operation in the block. With real parties, all of them must enter it."""
    monitor = Monitor(traces)
    hooks: list[Hook] = [
        *((MPCTensor, name, partial(monitor.method, name)) for name in _METHODS),
        (MPCTensor, "__init__", monitor.encryption),
        (Call, "run", monitor.torch_call),
        (ArithmeticSharedTensor, "div_", monitor.truncation),
        (crypten.nn.Module, "update_parameters", monitor.update),
    ]
    for owner, name, _ in hooks:
        observable(owner, name)
    guarded = [(owner, name, partial(monitor.if_innermost, hook)) for owner, name, hook in hooks]
    with tracking_layers(), monitor.watching(), observing("ranges", guarded):
        yield monitor


@contextmanager
def checking_ranges() -> Iterator[None]:
    """Raises AssertionError at the end of the block if an operation in it left its range.

    Every party must enter it, and each gets the findings with the values that they name.
    """
    refuse_between_hosts("checking_ranges()", "it needs all shares of every secret in one place")
    with monitoring() as monitor:
        try:
            yield
        except Exception as error:
            monitor.require_no_finding(error)  # the likely reason for the error
            raise
    monitor.require_no_finding()

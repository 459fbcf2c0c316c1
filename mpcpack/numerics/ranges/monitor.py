"""Watches CrypTen's operations, simulated or real, and hands their values to a range log."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import crypten
import crypten.communicator as comm
import numpy
import torch
from crypten.gradients import get_grad_fn
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor
from torch.utils._pytree import tree_leaves

from mpcpack import wire
from mpcpack.compat.products import PRODUCTS
from mpcpack.compat.stubs import Hook, Protocols, observable, observing
from mpcpack.models.graph import ConvertedModel, Node
from mpcpack.models.weights import RunningVariance, Weight
from mpcpack.numerics.ranges.domains import APPROXIMATIONS, IN_01, Probe
from mpcpack.numerics.ranges.overflow import FUSED_LIMITS, fused_bits, product_bits
from mpcpack.numerics.ranges.range_log import RangeLog
from mpcpack.numerics.ranges.records import CallSite
from mpcpack.numerics.settings import PRECISION, active_settings
from mpcpack.numerics.simulation.simulator import is_simulating
from mpcpack.secret.series import Series
from mpcpack.torch_ops import engines as engine
from mpcpack.torch_ops.calls import Call
from mpcpack.torch_ops.engines.simulated import whole_divisor
from mpcpack.wire.sites import current_layer, is_library_file, tracking_layers, user_site

Check = Callable[..., None]

# What happens inside these is reported under their name, which is the one that the user wrote.
_COMPOSITES = (
    *("abs", "argmax", "argmin", "avg_pool2d", "dot", "ger", "hardtanh", "max", "max_pool2d"),
    *("mean", "min", "norm", "polynomial", "pos_pow", "pow", "prod", "relu", "sign", "var"),
    *("where", "eq", "ge", "gt", "le", "lt", "ne"),
    *("__eq__", "__ge__", "__gt__", "__le__", "__lt__", "__ne__"),
)
_CONVERTED_PRODUCTS = ("Conv", "Gemm", "MatMul", "Mul")
_LAYER_FOLDERS = tuple(
    os.path.join(*name.split("."), "")
    for name in ("crypten.nn", "crypten.optim", "mpcpack.models", "mpcpack.torch_ops")
)

observable(Call, "run")
observable(ConvertedModel, "encrypt")
observable(Node, "forward")
observable(Series, "__call__")


def _called_by_user() -> bool:
    """False inside layers, optimizers and gradients, where tiny terms are routine."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library_file(file := frame.f_code.co_filename):
        if frame.f_code.co_name in ("backward", "update_parameters") or any(
            part in file for part in _LAYER_FOLDERS
        ):
            return False
        frame = frame.f_back
    return True


def _is_secret(value: Any) -> bool:
    return isinstance(value, MPCTensor) and value.ptype == crypten.mpc.arithmetic


def _bits(tensor: Any) -> int:
    return int(tensor.encoder.scale).bit_length() - 1


def _bits_for(public: torch.Tensor) -> int:
    """The precision at which a public operand meets a secret that has no fractional bits."""
    return int(crypten.cfg.encoder.precision_bits) if public.frac().any() else 0


def _ring_values(tensor: Any) -> torch.Tensor:
    if not tensor.share.numel():
        return tensor.share.double()
    with wire.off_the_record():
        return comm.get().all_reduce(tensor.share.contiguous()).double()


def _values(operand: Any) -> torch.Tensor:
    """The numbers in a secret or public operand."""
    if isinstance(operand, MPCTensor | ArithmeticSharedTensor):
        return _ring_values(operand) / operand.encoder.scale
    if torch.is_tensor(operand):
        return operand.detach().double()
    return torch.tensor(numpy.array(operand, dtype=numpy.float64))


class _Monitor:
    """Checks only the outermost watched operation, since that is the one its caller can change."""

    def __init__(self) -> None:
        self.communicator = comm.get()
        self.range_log = RangeLog(self.communicator.get_world_size())
        self.running: CallSite | None = None
        self.composite: str | None = None
        self.discards = False  # whether what is running drops small terms by design
        self.weighted: torch.Tensor | None = None  # which terms of a loss count

    def watch(self, name: str, check: Check) -> Callable[[Any], Any]:
        def wrap(operation: Callable[..., Any]) -> Callable[..., Any]:
            def watched(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
                if self.running or not self._is_watched(name, tensor, args):
                    return operation(tensor, *args, **kwargs)
                place = CallSite(self._label(name), user_site(), current_layer())
                failure = _failure_of(check, name, place, tensor, *args, **kwargs)
                self.running = place
                try:
                    result = operation(tensor, *args, **kwargs)
                finally:
                    self.running = None
                if failure:  # had the arguments been bad, CrypTen's own error would be out by now
                    raise failure
                return result

            return watched

        return wrap

    def composed(self, name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.running or self.composite or comm.get() is not self.communicator:
                return operation(*args, **kwargs)
            self.composite = name
            try:
                result = operation(*args, **kwargs)
            finally:
                self.composite = None
            if _is_secret(first := result[0] if isinstance(result, tuple) and result else result):
                self.range_log.returned(
                    CallSite(name, user_site(), current_layer()), _values(first)
                )
            return result

        return watched

    def converted_step(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def watched_forward(node: Any, inputs: list[Any], *args: Any) -> Any:
            op = label = node.step.op
            name = "Reciprocal" if op == "Div" else op
            if name in APPROXIMATIONS and self._is_watched(name, operand := inputs[-1], ()):
                place = CallSite(op, user_site(), current_layer())
                self._approximate(place, name, operand, _values(operand))
                label = f"result of {op}"
            before, self.discards = self.discards, op not in _CONVERTED_PRODUCTS
            try:
                return self.composed(label, forward)(node, inputs, *args)
            finally:
                self.discards = before

        return watched_forward

    def torch_call(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Hundreds of functions have no domain on record, so torch itself is the judge."""

        def watched_run(call: Call) -> Any:
            if self.running or self.composite or comm.get() is not self.communicator:
                return run(call)
            place = CallSite(call.name, user_site(), current_layer())
            try:
                expected = call.in_the_clear(_values)
            except (IndexError, RuntimeError, ValueError) as error:
                self.range_log.rejected(place, error)
                expected = None
            before, self.discards = self.discards, True
            try:
                results = self.composed(call.name, run)(call)
            finally:
                self.discards = before
            for got, exact in zip(tree_leaves(results), tree_leaves(expected), strict=False):
                if _is_secret(got) and exact is not None and exact.is_floating_point():
                    self.range_log.differed(place, _values(got), exact, _bits(got))
            return results

        return watched_run

    def converted_weights(self, encrypt: Callable[..., Any]) -> Callable[..., Any]:
        """A converted model rounds its weights itself, so encrypting them shows no loss."""

        def watched_encrypt(model: Any, mode: bool = True, *args: Any, **kwargs: Any) -> Any:
            for name, weight in model.named_modules() if mode else ():
                if isinstance(weight, Weight) and not weight.encrypted:
                    used = (
                        weight.inverse_std if isinstance(weight, RunningVariance) else weight.data
                    )
                    place = CallSite("encrypt", user_site(), name)
                    self._rounded(
                        place, "weight", _values(used), crypten.cfg.encoder.precision_bits
                    )
            return encrypt(model, mode, *args, **kwargs)

        return watched_encrypt

    def series(self, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        def watched_evaluate(series: Any, x: Any) -> Any:
            self.range_log.interpolates = True
            return evaluate(series, x)

        return watched_evaluate

    def _label(self, name: str) -> str:
        if self.composite and name in APPROXIMATIONS:
            return f"{name} in {self.composite}"
        return self.composite or name

    def _is_watched(self, name: str, tensor: Any, args: tuple[Any, ...]) -> bool:
        if comm.get() is not self.communicator:  # a simulation of its own, inside the block
            return False
        if name == "encrypt":  # CrypTen makes every result from an empty list
            return not (args and isinstance(args[0], list) and not args[0])
        return _is_secret(tensor)

    def _stored(self, place: CallSite, values: torch.Tensor, scale_bits: int, bits: int) -> None:
        self.range_log.stored(place, values, 2.0**scale_bits, bits, inner=bool(self.composite))

    def _rounded(self, place: CallSite, what: str, values: torch.Tensor, bits: int) -> None:
        if self.discards:
            return
        vital = what == "factor" or (
            what in ("input", "product") and not self.composite and _called_by_user()
        )
        self.range_log.rounded(place, what, values, bits, vital=vital)

    def encryption(
        self,
        name: str,
        place: CallSite,
        _: Any,
        tensor: Any,
        ptype: Any = None,
        *rest: Any,
        **kw: Any,
    ) -> None:
        self.range_log.encrypts = True
        # The one party of a simulation shares its own value, whatever the source.
        is_source = is_simulating() or kw.get("src", 0) == comm.get().get_rank()
        if ptype == crypten.mpc.binary or not is_source:
            return
        precision = kw.get("precision")
        precision = crypten.cfg.encoder.precision_bits if precision is None else precision
        values = _values(tensor)
        self._stored(place, values, precision, precision)
        self._rounded(place, "input", values, precision)

    def addition(self, name: str, place: CallSite, tensor: Any, value: Any, **options: Any) -> None:
        bits = max(_bits(operand) for operand in (tensor, value) if _is_secret(operand))
        left, right = _values(tensor), _values(value)
        if not _is_secret(value):
            bits = bits or _bits_for(right)
            self._rounded(place, "constant", right, bits)
        self._stored(place, getattr(left, name)(right), bits, bits)

    def total(self, name: str, place: CallSite, tensor: Any, *args: Any, **kwargs: Any) -> None:
        result = getattr(_values(tensor), name)(*args, **kwargs)
        self._stored(place, result, _bits(tensor), _bits(tensor))

    def accumulation(
        self,
        name: str,
        place: CallSite,
        tensor: Any,
        /,
        dim: int,
        index: Any,
        *rest: Any,
        **kw: Any,
    ) -> None:
        [source] = [*rest, *kw.values()]
        bits = max(_bits(operand) for operand in (tensor, source) if _is_secret(operand))
        left, right = _values(tensor), _values(source)
        if not _is_secret(source):
            bits = bits or _bits_for(right)
            self._rounded(place, "constant", right, bits)
        self._stored(place, getattr(left, name)(dim, index, right), bits, bits)

    def pooling(self, name: str, place: CallSite, tensor: Any, *args: Any, **kwargs: Any) -> None:
        bits = _bits(tensor) or crypten.cfg.encoder.precision_bits
        pool: Any = partial(torch.nn.functional.avg_pool2d, _values(tensor), *args, **kwargs)
        self._stored(place, pool(divisor_override=1), bits, bits)
        self._rounded(place, "quotient", pool(), bits)

    def product(self, name: str, place: CallSite, tensor: Any, value: Any, **options: Any) -> None:
        left, right = _values(tensor), _values(value)
        bits = _bits(tensor)
        if engine.current().exact:  # a public factor keeps its digits
            theirs = _bits(value) if _is_secret(value) else None
            result = getattr(torch, name)(left, right, **options)
            kept = max(bits, _bits_for(right) if theirs is None and not bits else theirs or 0)
            self._stored(
                place, result, product_bits(name, bits, theirs, not right.frac().any()), kept
            )
            self._rounded(place, "product", result, kept)
            return
        if _is_secret(value):
            other_bits = _bits(value)
        elif isinstance(value, int):
            other_bits = 0
        else:
            other_bits = bits or _bits_for(right)
            self._rounded(place, "factor", right, other_bits)
        result = getattr(torch, name)(left, right, **options)
        self._stored(place, result, bits + other_bits, max(bits, other_bits))
        if bits and other_bits:
            self._rounded(place, "product", result, max(bits, other_bits))

    def square(self, name: str, place: CallSite, tensor: Any) -> None:
        self.product("mul", place, tensor, tensor)

    def division(self, name: str, place: CallSite, tensor: Any, y: Any) -> None:
        bits = _bits(tensor)
        if whole_divisor(y) is None:
            self.product("mul", place, tensor, 1 / _values(y))
        elif bits:
            quotient = _values(tensor) / _values(y)
            self._stored(place, quotient, bits, bits)
            self._rounded(place, "quotient", quotient, bits)

    def secret_division(self, divide: Callable[..., Any]) -> Callable[..., Any]:
        """Dividing by a secret is a reciprocal and a product, and is checked as those."""
        watched = self.watch("div", self.division)(divide)

        def watched_divide(x: Any, y: Any) -> Any:
            if not isinstance(y, MPCTensor):
                return watched(x, y)
            quotient = divide(x, y)
            if is_simulating() and not self.running and self._is_watched("div", x, ()):
                place = CallSite(self._label("div"), user_site(), current_layer())
                self.range_log.divided(
                    place, _values(x), _values(y), _values(quotient), _bits(quotient)
                )
            return quotient

        return watched_divide

    def _approximate(
        self, place: CallSite, name: str, tensor: Any, values: torch.Tensor, positive: bool = False
    ) -> None:
        settings = active_settings() | ({"functions.reciprocal_all_pos": True} if positive else {})
        own_precision = None if _bits(tensor) == settings[PRECISION] else _bits(tensor)
        probe = Probe(name, tuple(settings.items()), self.range_log.world_size, own_precision)
        self.range_log.approximated(place, probe, values)

    def approximation(
        self, name: str, place: CallSite, tensor: Any, input_in_01: bool = False
    ) -> None:
        values = _values(tensor)
        if name == "log" and self.weighted is not None:
            values = values[self.weighted.expand_as(values)]
        self._approximate(place, name + IN_01 * input_in_01, tensor, values)

    def softmax(self, name: str, place: CallSite, tensor: Any, dim: int, **_: Any) -> None:
        if tensor.dim() == 0 or tensor.size(dim) == 1:
            return
        values = _values(tensor)
        logits = values - values.amax(dim, keepdim=True)
        last = "reciprocal" if name == "softmax" else "log"
        for step, seen in [("exp", logits), (last, logits.exp().sum(dim))]:
            part = CallSite(f"{step} in {name}", place.site, place.layer)
            self._approximate(part, step, tensor, seen, positive=step == "reciprocal")

    def loss(self, binary: bool, forward: Callable[..., Any]) -> Callable[..., Any]:
        """A cross entropy takes the log of every probability, then multiplies most by zero."""

        def weighted_forward(ctx: Any, scores: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            weights = _values(target)
            self.weighted = (torch.stack([weights, 1 - weights]) if binary else weights) != 0
            try:
                return forward(ctx, scores, target, *args, **kwargs)
            finally:
                self.weighted = None

        return weighted_forward

    def update(self, update: Callable[..., Any]) -> Callable[..., Any]:
        """Unless it is given a threshold of the user's own, CrypTen drops large gradients."""

        def watched_update(model: Any, learning_rate: Any, *args: Any, **kwargs: Any) -> Any:
            drops = not (args or kwargs or engine.current().exact)
            for name, parameter in model.named_parameters() if drops else ():
                if self._is_watched("update_parameters", parameter.grad, ()):
                    place = CallSite("update_parameters", user_site(), name.removesuffix(".data"))
                    self.range_log.applied(place, _values(parameter.grad))
            return update(model, learning_rate, *args, **kwargs)

        return watched_update

    def protocol(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def watched_run(name: str, protocol: Any, *operands: Any) -> Any:
            limit = FUSED_LIMITS.get(name)
            if limit and not self.running and comm.get() is self.communicator:
                place = CallSite(self._label(limit.label), user_site(), current_layer())
                sizes, bits = limit.size(*map(_values, operands)), fused_bits(limit, operands)
                self._stored(place, sizes, bits, bits + limit.bits - 63)
            return run(name, protocol, *operands)

        return watched_run

    def truncation(self, divide: Callable[..., Any]) -> Callable[..., Any]:
        def watched_divide(tensor: Any, y: Any) -> Any:
            whole = whole_divisor(y)
            if self.running and whole is not None and not engine.current().exact:
                scale = tensor.encoder.scale * (whole if isinstance(whole, int) else 1)
                self.range_log.truncated(self.running, _ring_values(tensor), scale, _bits(tensor))
            return divide(tensor, y)

        return watched_divide


def _failure_of(check: Check, /, *args: Any, **kwargs: Any) -> Exception | None:
    try:
        check(*args, **kwargs)
    except (TypeError, ValueError, IndexError, RuntimeError) as failure:
        return failure
    return None


@contextmanager
def monitoring() -> Iterator[RangeLog]:
    """Records every operation in the block. With real parties, all of them must enter it."""
    monitor = _Monitor()
    checks: list[tuple[Iterable[str], Check]] = [
        (["add", "sub"], monitor.addition),
        (["sum", "cumsum", "trace"], monitor.total),
        (["index_add", "scatter_add"], monitor.accumulation),
        (["avg_pool2d"], monitor.pooling),
        (PRODUCTS, monitor.product),
        (["square"], monitor.square),
        ([name for name in APPROXIMATIONS if hasattr(MPCTensor, name)], monitor.approximation),
        (["softmax", "log_softmax"], monitor.softmax),
    ]
    wrappers: list[Hook] = [
        *(
            (MPCTensor, name, monitor.watch(name, check))
            for names, check in checks
            for name in names
        ),
        *((MPCTensor, name, partial(monitor.composed, name.strip("_"))) for name in _COMPOSITES),
        (MPCTensor, "__init__", monitor.watch("encrypt", monitor.encryption)),
        (Call, "run", monitor.torch_call),
        (ConvertedModel, "encrypt", monitor.converted_weights),
        (crypten.nn.Module, "update_parameters", monitor.update),
        (Node, "forward", monitor.converted_step),
        (Series, "__call__", monitor.series),
        (MPCTensor, "div", monitor.secret_division),
        (ArithmeticSharedTensor, "div_", monitor.truncation),
        (Protocols, "run", monitor.protocol),
    ]
    for name in ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits"):
        wrappers.append((get_grad_fn(name), "forward", partial(monitor.loss, "binary" in name)))
    with tracking_layers(), observing("ranges", wrappers):
        yield monitor.range_log


@contextmanager
def checking_ranges() -> Iterator[None]:
    """Raises AssertionError at the end of the block if an operation in it left its range.

    Every party must enter it. It opens every operand to every party, so it is for tests only.
    """
    __tracebackhide__ = True
    with monitoring() as range_log:
        try:
            yield
        except Exception as error:
            if range_log.findings:  # the likely reason for the error
                raise AssertionError(_report(range_log)) from error
            raise
    if range_log.findings:
        raise AssertionError(_report(range_log))


def _report(range_log: RangeLog) -> str:
    return "\n".join(map(str, range_log.findings))

"""One call of a torch function or method: finds its plan, runs it, and hands out the results."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import crypten
import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from mpcpack.compat.autograd import views
from mpcpack.compat.autograd.graph import inherit
from mpcpack.compat.calls import moves, writes
from mpcpack.compat.calls.torch_calls import has_secret
from mpcpack.compat.dtypes import dtype_of, label_of, set_dtype, undeclared
from mpcpack.compat.tensors.engine import is_native
from mpcpack.secret import layout
from mpcpack.secret.values import Value, differentiable, is_secret, is_whole, precision
from mpcpack.torch_ops import operators, refusals  # noqa: F401
from mpcpack.torch_ops.memory import storage_of
from mpcpack.torch_ops.plans import Output, Plan, as_secret
from mpcpack.torch_ops.refusals import PublicWrite, Refusal
from mpcpack.torch_ops.registry import STAND_INS
from mpcpack.torch_ops.tracing import Tracer, is_tracing

_PLAIN = (
    *(type(None), type(...), bool, int, float, complex, str, range, numpy.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_MOST_PLANS, _MOST_BYTES = 1024, 2**28
_CASTS = {Tensor.long: torch.int64, Tensor.int: torch.int32, Tensor.bool: torch.bool}

_plans: dict[Any, tuple[Plan, int]] = {}  # the last used is last


def _strides(tensor: Tensor) -> tuple[int, ...] | None:
    """Those of a copy of the tensor, unless that is contiguous."""
    if tensor.is_contiguous():
        return None
    copy = torch.empty_like(tensor, device="meta")
    return None if copy.is_contiguous() else copy.stride()


class _Arguments:
    """A call's distinct tensors, and a key that says all else about it."""

    def __init__(self, args: Any, kwargs: dict[str, Any]) -> None:
        self.tensors: list[Value] = []
        self.originals: list[Any] = []
        self.has_objects = False
        self._numbers: dict[int, int] = {}
        self._given = [list(args), *kwargs.values()]
        self._keywords = tuple(kwargs)
        self.key = (self._describe(self._given), self._keywords, precision())

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, _PLAIN):
            return kind, value
        if isinstance(value, list | tuple):
            return kind, *map(self._describe, value)
        if kind is slice:
            return kind, *map(self._describe, (value.start, value.stop, value.step))
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        if not isinstance(value, crypten.CrypTensor | Tensor | numpy.ndarray):
            self.has_objects = True
            return None
        self._numbers[id(value)] = len(self.tensors)
        self.originals.append(value)
        if isinstance(value, crypten.CrypTensor):
            self.tensors.append(value)
            share = value._tensor._tensor
            return share.shape, _strides(share), label_of(value), is_whole(value), value.ptype
        self.tensors.append(public := torch.as_tensor(value).detach())
        return public.shape, public.dtype

    def dtypes(self, function: Callable[..., Any]) -> list[torch.dtype]:
        """A cast to integers always rounds an input, whose placeholder may be a float."""
        dtypes = [dtype_of(each) if is_secret(each) else each.dtype for each in self.tensors]
        given = [*self._given[0], *self._given[1:]] if function is Tensor.to else []
        wanted = next((each for each in given if type(each) is torch.dtype), _CASTS.get(function))
        if wanted and not wanted.is_floating_point and is_secret(x := self.tensors[0]):
            dtypes[0] = dtypes[0] if is_whole(x) and label_of(x) is not int else torch.float32
        return dtypes

    def call(self, function: Callable[..., Any], tensors: list[Tensor]) -> Any:
        """Calls the function with these in the place of the call's own tensors."""

        def replaced(value: Any) -> Any:
            if type(value) in (list, tuple) or (isinstance(value, tuple) and is_secret(*value)):
                return (list if type(value) is list else tuple)(map(replaced, value))
            if type(value) is slice:
                return slice(*map(replaced, (value.start, value.stop, value.step)))
            return tensors[self._numbers[id(value)]] if id(value) in self._numbers else value

        args, *named = replaced(self._given)
        return function(*args, **dict(zip(self._keywords, named, strict=True)))


def _trace(function: Callable[..., Any], arguments: _Arguments) -> Plan:
    tracer, tensors = Tracer(), arguments.tensors
    if any(is_secret(each) and each.ptype != crypten.mpc.arithmetic for each in tensors):
        raise Refusal("it needs arithmetic shares. Convert with x.to(crypten.mpc.arithmetic)")
    plan, memory = tracer.plan, tracer.memory
    plan.dtypes, slots = arguments.dtypes(function), [plan.new_slot() for _ in tensors]
    with tracer.running():
        dummies = []
        for tensor, dtype, slot in zip(tensors, plan.dtypes, slots, strict=True):
            dummy = torch.zeros(tensor.shape, dtype=dtype)
            if not is_secret(tensor):
                dummy.copy_(tensor)
            elif strides := _strides(tensor.share):
                dummy = dummy.as_strided(tensor.shape, strides)
            if is_whole(tensor) and label_of(tensor) is int:
                tracer.may_be_masks.add(storage_of(dummy))
            memory.hold(dummy, slot, is_secret(tensor))
            dummies.append(dummy)
        with tracer:
            result = arguments.call(STAND_INS.get(function, function), dummies)
        for place, (tensor, dummy) in enumerate(zip(tensors, dummies, strict=True)):
            if dummy.numel() and memory.read(dummy) != place:
                if memory.is_secret(dummy) and not is_secret(tensor):
                    raise PublicWrite(refusals.PUBLIC_WRITE)
                plan.writes[place] = memory.read(dummy)
        sources = {storage_of(dummy): place for place, dummy in enumerate(dummies)}
        leaves, plan.structure = tree_flatten(result, lambda leaf: type(leaf) is torch.Size)
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                if leaf.is_complex() or leaf.layout != torch.strided or leaf.device.type != "cpu":
                    raise Refusal("a secret is a dense tensor of real numbers, on the CPU")
                source = sources.get(storage_of(leaf))
                is_view = source is not None and leaf is not dummies[source]
                leaf = Output(memory.read(leaf), leaf.dtype, source, is_view, _strides(leaf))
            plan.outputs.append(leaf)
    plan.prune()
    return plan


def _plan_for(function: Callable[..., Any], arguments: _Arguments) -> Plan:
    key = function, arguments.key
    if not arguments.has_objects and (known := _plans.pop(key, None)):
        _plans[key] = known
        return known[0]
    plan = _trace(function, arguments)
    if plan.repeatable and not arguments.has_objects:
        _plans[key] = plan, plan.nbytes
        while len(_plans) > _MOST_PLANS or sum(size for _, size in _plans.values()) > _MOST_BYTES:
            del _plans[next(iter(_plans))]
    return plan


def _assign(target: Value, value: Value) -> None:
    if not is_secret(target):
        target.resize_(value.shape).copy_(value)
        return
    value = set_dtype(layout.clone(as_secret(value)), label_of(target))
    if target.shape != value.shape:  # as `out=` asks
        target.share = torch.empty_like(value.share)
    writes.write(target, ..., value)


def _true_views(function: Callable[..., Any], arguments: _Arguments) -> list[Any]:
    """The same call on the shares, so that a write to a view reaches the tensor behind it."""
    shares = [tensor.share if is_secret(tensor) else tensor for tensor in arguments.tensors]
    with suppress(RuntimeError):  # shares may be laid out in a way that has no such view
        return tree_leaves(arguments.call(function, shares))
    return []


def _own(value: Value, output: Output, taken: set[int]) -> Value:
    """A result with memory of its own, laid out as torch's is."""
    share = value._tensor._tensor
    is_alike = share.stride() == output.strides if output.strides else share.is_contiguous()
    if storage_of(share) in taken or not is_alike:
        value = moves.copy_with(value, output.strides)
    taken.add(storage_of(value._tensor._tensor))
    return value if output.dtype.is_floating_point else value.shallow_copy()  # with no gradient


def _results(function: Callable[..., Any], arguments: _Arguments, plan: Plan) -> list[Any]:
    tensors = arguments.tensors
    inputs = list(tensors)
    for place in plan.writes:  # a gradient may need the values that are about to be overwritten
        inputs[place] = layout.clone(tensors[place])
    slots = plan.run(inputs)
    secrets = [tensor for tensor in tensors if is_secret(tensor)]
    taken = {storage_of(secret._tensor._tensor) for secret in secrets}
    results, shares = [], None
    for place, output in enumerate(plan.outputs):
        if not isinstance(output, Output):
            results.append(output)
            continue
        source: Value = None if output.source is None else tensors[output.source]
        if source is not None and not output.is_view:
            results.append(source)
            continue
        value = slots[output.slot]
        if not is_secret(value):  # its scale must not follow a dtype that a placeholder may have
            is_exact = output.dtype is torch.bool or all(map(is_whole, secrets))
            value = as_secret(value if is_exact else value.double())
        if is_secret(source):
            shares = _true_views(function, arguments) if shares is None else shares
        if is_secret(source) and shares and storage_of(shares[place]) == storage_of(source.share):
            value = differentiable(value.shallow_copy(), (value, lambda grad: grad))
            value._tensor = value._tensor.shallow_copy()
            value.share = shares[place]
            set_dtype(views.link(source, value), label_of(source))
        else:
            is_real = output.dtype.is_floating_point
            label = undeclared(output.dtype, map(label_of, secrets)) if is_real else output.dtype
            value = set_dtype(_own(value, output, taken), label)
        results.append(inherit(value, arguments.originals))
    for place, slot in plan.writes.items():
        _assign(tensors[place], slots[slot])
    return results


class Call:
    """A call that has been traced. The range checks observe `run`."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, name: str) -> None:
        self._function, self._name = function, name
        self._arguments = _Arguments(args, kwargs)
        self._plan = _plan_for(function, self._arguments)

    @property
    def name(self) -> str:
        return _name_of(self._function, self._name)

    def run(self) -> Any:
        results = _results(self._function, self._arguments, self._plan)
        return tree_unflatten(results, self._plan.structure)

    def restated(self, stand_in: Callable[[Value, torch.dtype], Any]) -> partial[Any] | None:
        """The call with a stand-in for each tensor. None if its result is up to chance."""
        tensors = list(map(stand_in, self._arguments.tensors, self._plan.dtypes))
        call = self._arguments.call(partial(partial, self._function), tensors)
        return None if self._plan.is_random else call


def _name_of(function: Callable[..., Any], given: str) -> str:
    name = given or torch.overrides.resolve_name(function) or getattr(function, "__name__", "")
    return name.replace("torch.functional.", "torch.").replace("torch.Tensor.", "Tensor.")


def call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], name: str = "") -> Any:
    """`function(*args, **kwargs)`, where any of the tensors may be secret."""
    __tracebackhide__ = True
    if args and isinstance(args[0], Tensor) and not has_secret((args, *kwargs.values())):
        return function(*args, **kwargs)  # the plain run of `compare` has CrypTen's methods too
    try:
        if reason := refusals.CALLS.get(getattr(function, "__name__", "")):
            raise Refusal(reason)
        if is_tracing():
            raise Refusal("it is called by a function that torch was given. Pass it the secret")
        is_native()  # raises for settings that the engine would ignore
        return Call(function, args, kwargs, name).run()
    except Refusal as reason:
        message = f"{_name_of(function, name)} cannot run on a secret: {reason}."
        raise type(reason)(message) from None

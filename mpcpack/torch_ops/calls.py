"""One call of a torch function or method: finds its plan, runs it, and hands out the results."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import crypten
import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from mpcpack.compat.autograd import writes
from mpcpack.compat.dtypes import dtype_of, set_dtype
from mpcpack.secret.values import Value, differentiable, fixed, is_secret, is_whole
from mpcpack.torch_ops import operators, refusals  # noqa: F401
from mpcpack.torch_ops.memory import storage_of
from mpcpack.torch_ops.plans import Output, Plan, as_secret
from mpcpack.torch_ops.refusals import PublicWrite, Refusal
from mpcpack.torch_ops.registry import STAND_INS
from mpcpack.torch_ops.tracing import Tracer, is_tracing
from mpcpack.wire.checks.fingerprints import mark_as_made_from

_PLAIN = (
    *(type(None), type(...), bool, int, float, complex, str, range, numpy.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_MOST_PLANS, _MOST_BYTES = 1024, 2**28
_MOST_GUESSES = 3

_plans: OrderedDict[Any, tuple[Plan, int]] = OrderedDict()


class _Arguments:
    """A call's distinct tensors, and a key that says all else about it."""

    def __init__(self, args: Any, kwargs: dict[str, Any]) -> None:
        self.tensors: list[Value] = []
        self.has_objects = False
        self._numbers: dict[int, int] = {}
        self._given = [list(args), *kwargs.values()]
        self._keywords = tuple(kwargs)
        self.key = (self._describe(self._given), self._keywords)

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
        if isinstance(value, crypten.CrypTensor):
            self.tensors.append(value)
            return value.share.shape, dtype_of(value), is_whole(value), value.ptype
        self.tensors.append(public := torch.as_tensor(value).detach())
        return public.shape, public.dtype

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


def _dtypes_to_try(tensors: list[Value]) -> Iterator[list[torch.dtype]]:
    """Sharing forgets a dtype. So a secret is a float, unless torch wants an index or a mask."""
    floats = [t.dtype for t in tensors if not is_secret(t) and t.is_floating_point() and t.dim()]
    real = max(floats, key=lambda dtype: dtype.itemsize, default=torch.float32)
    known = [(dtype_of(t) or real) if is_secret(t) else t.dtype for t in tensors]
    unknown = [place for place, t in enumerate(tensors) if is_secret(t) and not dtype_of(t)]
    yield known
    for count in range(1, _MOST_GUESSES + 1):
        for dtype in (torch.long, torch.bool, torch.int32):
            for places in itertools.combinations(unknown[::-1][:6], count):
                yield [dtype if place in places else old for place, old in enumerate(known)]


def _trace_as(function: Callable[..., Any], arguments: _Arguments, dtypes: list[Any]) -> Plan:
    tracer, tensors = Tracer(), arguments.tensors
    plan, memory = tracer.plan, tracer.memory
    plan.dtypes = dtypes
    with tracer.running():
        dummies = []
        for tensor, dtype in zip(tensors, dtypes, strict=True):
            dummies.append(dummy := torch.zeros(tensor.shape, dtype=dtype))
            if not is_secret(tensor):
                dummy.copy_(tensor)
            elif dtype is torch.long and is_whole(tensor) and not dtype_of(tensor):
                tracer.may_be_masks.add(storage_of(dummy))
            memory.hold(dummy, plan.new_slot(), is_secret(tensor))
        with tracer:
            result = arguments.call(function, dummies)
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
                leaf = Output(memory.read(leaf, is_view), leaf.dtype, source, is_view)
            plan.outputs.append(leaf)
    plan.prune()
    return plan


def _trace(function: Callable[..., Any], arguments: _Arguments) -> Plan:
    if any(is_secret(t) and t.ptype != crypten.mpc.arithmetic for t in arguments.tensors):
        raise Refusal("it needs arithmetic shares. Convert with x.to(crypten.mpc.arithmetic)")
    errors = []
    for dtypes in _dtypes_to_try(arguments.tensors):
        try:
            return _trace_as(STAND_INS.get(function, function), arguments, dtypes)
        except Refusal:
            raise
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            errors.append(error)
    # An error that is about a dtype says less than the one that the right dtype runs into.
    raise next((error for error in errors if not _is_about_dtype(error)), errors[0])


def _is_about_dtype(error: Exception) -> bool:
    return any(word in str(error).lower() for word in ("type", "float", "long", "bool", "int64"))


def _plan_for(function: Callable[..., Any], arguments: _Arguments) -> Plan:
    key = function, arguments.key
    if key in _plans and not arguments.has_objects:
        _plans.move_to_end(key)
        return _plans[key][0]
    plan = _trace(function, arguments)
    if plan.repeatable and not arguments.has_objects:
        _plans[key] = plan, plan.nbytes
        while len(_plans) > _MOST_PLANS or sum(size for _, size in _plans.values()) > _MOST_BYTES:
            _plans.popitem(last=False)
    return plan


def _assign(target: Value, value: Value) -> None:
    if not is_secret(target):
        target.resize_(value.shape).copy_(value)
        return
    dtype, value = dtype_of(target), as_secret(value)
    if target.shape != value.shape:  # as `out=` and `unsqueeze_` ask
        target.share = torch.empty_like(value.share)
    target.copy_((value if is_whole(target) else fixed(value)).clone())
    set_dtype(target, dtype)


def _true_views(function: Callable[..., Any], arguments: _Arguments) -> list[Any]:
    """The same call on the shares, so that a write to a view reaches the tensor behind it."""
    shares = [tensor.share if is_secret(tensor) else tensor for tensor in arguments.tensors]
    with suppress(RuntimeError):  # shares may be laid out in a way that has no such view
        return tree_leaves(arguments.call(function, shares))
    return []


def _results(function: Callable[..., Any], arguments: _Arguments, plan: Plan) -> list[Any]:
    tensors = arguments.tensors
    inputs = list(tensors)
    for place in plan.writes:  # a gradient may need the values that are about to be overwritten
        inputs[place] = tensors[place].clone()
    slots = plan.run(inputs)
    secrets = [tensor for tensor in tensors if is_secret(tensor)]
    # Integers that were shared with no fractional bits may be too large to gain any.
    keeps_whole = any(is_whole(secret) and not dtype_of(secret) for secret in secrets)
    taken = {storage_of(secret.share) for secret in secrets}
    results, fresh, views = [], [], None
    for place, output in enumerate(plan.outputs):
        if not isinstance(output, Output):
            results.append(output)
            continue
        if output.source is not None and not output.is_view:
            results.append(tensors[output.source])
            continue
        value = as_secret(slots[output.slot])
        if output.is_view and is_secret(source := tensors[output.source]):  # type: ignore[index]
            views = _true_views(function, arguments) if views is None else views
            value = differentiable(value.shallow_copy(), (value, lambda grad: grad))
            if views and storage_of(views[place]) == storage_of(source.share):
                value._tensor = value._tensor.shallow_copy()
                value.share = views[place]
                writes.link(source, value)
        else:
            if not output.dtype.is_floating_point:
                value = value.shallow_copy()  # it has no gradient
            elif not keeps_whole:
                value = fixed(value)
            if storage_of(value.share) in taken:
                value = value.clone()
            taken.add(storage_of(value.share))
            fresh.append(value)
        results.append(set_dtype(value, output.dtype))
    for place, slot in plan.writes.items():
        _assign(tensors[place], slots[slot])
    publics = [tensors[place] for place in plan.read if not is_secret(tensors[place])]
    if publics or plan.constants:
        mark_as_made_from(
            fresh + [tensors[place] for place in plan.writes], [plan.constants, publics]
        )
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

    def in_the_clear(self, reveal: Callable[[Value], Tensor]) -> Any:
        """What torch gives for the opened operands. None if that is up to chance."""
        if self._plan.is_random:
            return None
        opened = list(zip(map(reveal, self._arguments.tensors), self._plan.dtypes, strict=True))

        def evaluate(real: torch.dtype | None) -> Any:
            tensors = [
                x.to(real or dtype, copy=True) if dtype.is_floating_point else x.round().to(dtype)
                for x, dtype in opened
            ]
            return self._arguments.call(self._function, tensors)

        with suppress(RuntimeError):  # an argument may ask for a narrower dtype
            return evaluate(torch.float64)
        return evaluate(None)


def _name_of(function: Callable[..., Any], given: str) -> str:
    name = given or torch.overrides.resolve_name(function) or getattr(function, "__name__", "")
    return name.replace("torch.functional.", "torch.").replace("torch.Tensor.", "Tensor.")


def call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], name: str = "") -> Any:
    """`function(*args, **kwargs)`, where some of the tensors are secret."""
    __tracebackhide__ = True
    try:
        if reason := refusals.CALLS.get(getattr(function, "__name__", "")):
            raise Refusal(reason)
        if is_tracing():
            raise Refusal("it is called by a function that torch was given. Pass it the secret")
        return Call(function, args, kwargs, name).run()
    except Refusal as reason:
        message = f"{_name_of(function, name)} cannot run on a secret: {reason}."
        raise type(reason)(message) from None

"""Runs a call on dummies, and rewrites each operator that meets a secret down to primitives.

Nothing here sends a message or sees a secret's value. So the plan is the same for every party, and
a call that is refused has changed nothing.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from mpcpack.compat.tracing import DispatchMode
from mpcpack.secret.steps import require_within
from mpcpack.secret.values import Value
from mpcpack.torch_ops import refusals
from mpcpack.torch_ops.coercion import coerce
from mpcpack.torch_ops.memory import Memory, storage_of
from mpcpack.torch_ops.plans import Plan
from mpcpack.torch_ops.refusals import Refusal
from mpcpack.torch_ops.registry import GUARDS, PRIMITIVES, RULES, look_up, name_of

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# These read only the shape and dtype of their first operand.
_LIKE = frozenset(
    """empty_like full_like is_same_size new_empty new_empty_strided new_full new_ones new_zeros
    ones_like zeros_like _has_compatible_shallow_copy_type _fused_sdp_choice""".split()
)
# Checks of values, which nobody can make on a secret.
_CHECKS = frozenset({"_assert_async", "_assert_tensor_metadata", "_linalg_check_errors"})
# These read integer tensors straight from memory, where the trace cannot see it.
_PEEKING = frozenset(
    """_pack_padded_sequence _pad_packed_sequence ctc_loss.Tensor gru.data lstm.data rnn_relu.data
    rnn_tanh.data tensor_split.tensor_indices_or_sections""".split()
)
_PLACEMENT = ("device", "layout", "memory_format", "non_blocking", "pin_memory")

_running: ContextVar["Tracer"] = ContextVar("tracer")  # parties may be threads


def is_tracing() -> bool:
    return _running.get(None) is not None


def is_secret(*dummies: Any) -> bool:
    """For a rule: whether any of these stands for a secret."""
    return any(map(_running.get().memory.is_secret, _tensors(dummies)))


def may_be_mask(dummy: Tensor) -> bool:
    """For a rule: whether this is a whole secret, as comparisons give, of no known dtype."""
    return storage_of(dummy) in _running.get().may_be_masks


def through(function: Callable[..., Value], x: Tensor, *args: Any, shape: Any = None) -> Tensor:
    """For a rule: a step that is no operator of torch's. Its result is a secret like x."""
    memory = _running.get().memory
    with _disable_current_modes():
        result = torch.zeros_like(x) if shape is None else x.new_zeros(shape)
        memory.record(function, (x, *args), {}, [result], secret=True)
    return result


def _checked(x: Value, low: float, high: float, what: str) -> Value:
    require_within(x, low, high, what)
    return x


def within(x: Any, low: float, high: float, what: str) -> Any:
    """For a rule: x, of which the range check is told that torch takes no other values."""
    return through(_checked, x, low, high, what) if is_secret(x) else x


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in op._schema.arguments if not each.is_out]


@cache
def _functional(op: Any) -> Any:
    """The operator that returns what this one writes, or None."""
    name = name_of(op)
    stem = name.replace("__i", "__", 1) if name.endswith("__") else name.removesuffix("_")
    for candidate in (stem, stem + "_functional"):
        packet = getattr(getattr(torch.ops, op.namespace), candidate, None)
        for overload in packet.overloads() if packet else ():
            other = getattr(packet, overload)
            if not other._schema.is_mutable and _signature(other) == _signature(op):
                return other
    return None


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = op._schema.arguments
    given = dict(zip([each.name for each in parameters], args, strict=False)) | kwargs
    return _tensors([given.get(each.name) for each in parameters if each.is_write])


def _on_copies(op: Any, *args: Any, **kwargs: Any) -> list[Tensor]:
    args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
    op(*args, **kwargs)
    return _written(op, args, kwargs)


def _has_dynamic_shape(op: Any, args: Sequence[Any]) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags


def _missing(op: Any, detail: str = "") -> Refusal:
    return Refusal(f"mpcpack has no secret form of {op.namespace}.{name_of(op)}{detail}")


def _checked_call(op: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """The keywords to pass on. An argument that the function does not declare is refused."""
    kwargs = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
    signature = inspect.signature(function)
    try:
        signature.bind_partial(*args, **kwargs)
    except TypeError:
        named = [each.name for each in op._schema.arguments][len(signature.parameters) : len(args)]
        named += [key for key in kwargs if key not in signature.parameters]
        raise _missing(op, f" with the argument {', '.join(named)}") from None
    return kwargs


class Tracer(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.plan = Plan()
        self.memory = Memory(self.plan)
        self._decomposing: list[Any] = []
        self.may_be_masks: set[int] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        """In inference mode an operator arrives before torch takes it apart for autograd."""
        token = _running.set(self)
        try:
            with (
                _disable_current_modes(),
                torch.random.fork_rng(devices=[]),
                torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
                torch.inference_mode(),
            ):
                yield
        finally:
            _running.reset(token)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(op)
        if is_secret(args, kwargs):
            args, kwargs = coerce(op, args, kwargs, self.memory.is_secret, self._as)
        tensors = _tensors((args, kwargs))
        variables = [tensor for tensor in tensors if self.memory.is_variable(tensor)]
        secrets = [tensor for tensor in variables if self.memory.is_secret(tensor)]
        secret = bool(secrets) or torch.Tag.nondeterministic_seeded in op.tags
        self.plan.is_random |= name in ("rand", "randn", "normal")  # all draws are written in these
        if not (variables or secret):
            return op(*args, **kwargs)
        if name in _LIKE and not op._schema.is_mutable:
            result = op(*args, **kwargs)
            return result.zero_() if "empty" in name else result  # all parties need the same
        if secrets and name in _CHECKS:
            return None
        if name in refusals.OPERATORS:
            if secrets:
                raise Refusal(refusals.OPERATORS[name])
            self.plan.repeatable = False
        if name in _PEEKING or op.__name__ in _PEEKING:
            if any(not tensor.is_floating_point() for tensor in secrets):
                raise Refusal(refusals.PYTHON_VALUE)
            self.plan.repeatable = False
        if _has_dynamic_shape(op, args) and len(variables) > len(secrets):
            self.plan.repeatable = False
        if secret and (result := self._by_our_own(op, args, kwargs)) is not NotImplemented:
            return result
        if op.has_kernel_for_dispatch_key(_COMPOSITE) and (
            torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)
        ):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if op.namespace == "prims":
            with self:
                return op.impl_aten(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view":
            return self._view(op, args, kwargs)
        if op._schema.is_mutable:
            return self._write(op, args, kwargs, secret)
        if secret:
            return self._by_decomposition(op, args, kwargs)
        result = op(*args, **kwargs)
        self.plan.repeatable &= all(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
        self.memory.record(op, args, kwargs, _tensors(result), secret=False)
        return result

    def _as(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """The same value under another dtype."""
        if not self.memory.is_secret(tensor):
            with self:
                return tensor.to(dtype)
        self.memory.alias(other := torch.zeros_like(tensor, dtype=dtype), tensor)
        return other

    def _view(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if any(view.dtype != args[0].dtype for view in _tensors(result)):
            raise Refusal(refusals.MEMORY)
        return result

    def _write(self, op: Any, args: Any, kwargs: Any, secret: bool) -> Any:
        targets, fresh = _written(op, args, kwargs), []
        if not secret:
            values = _on_copies(op, *args, **kwargs)
            self.memory.record(partial(_on_copies, op), args, kwargs, values, secret=False)
        elif (functional := _functional(op)) is None:
            raise _missing(op)
        else:
            shapes = self._expected(partial(_on_copies, op), args, kwargs)
            outs = {each.name for each in op._schema.arguments if each.is_out}
            positional = [each for each in op._schema.arguments if not each.kwarg_only]
            defaults = [each.default_value for each in positional[len(args) :]]
            named = {key: value for key, value in kwargs.items() if key not in outs}
            with self:
                results = _tensors(functional(*args, *defaults, **named))
                fresh = results[: -len(shapes)]  # what it returns besides what it writes
                values = [
                    result.to(like.dtype).expand(like.shape)
                    for result, like in zip(results[len(fresh) :], shapes, strict=True)
                ]
        for target, value in zip(targets, values, strict=True):
            if target.shape != value.shape:
                target.resize_(value.shape)
            self.memory.write(target, value)
        returned = fresh or targets[: len(op._schema.returns)]
        return returned[0] if len(returned) == 1 else tuple(returned) or None

    def _expected(self, op: Any, args: Any, kwargs: Any) -> Any:
        """New dummies like the operator's results. This is where torch checks the arguments."""
        try:
            result = op(*args, **kwargs)
        except RuntimeError as error:  # it may only be that a dummy's zeros are no divisors

            def invertible(tensor: Tensor) -> Tensor:
                if not self.memory.is_secret(tensor):
                    return tensor
                if tensor.dim() < 2 or not tensor.is_floating_point():
                    return torch.ones_like(tensor)
                return (torch.ones_like(tensor) + torch.eye(*tensor.shape[-2:])) / 2

            args, kwargs = tree_map_only(Tensor, invertible, (args, kwargs))
            try:
                result = op(*args, **kwargs)
            except RuntimeError:
                raise error from None
        for tensor in _tensors(result):
            if tensor.is_complex() or tensor.is_quantized or tensor.layout != torch.strided:
                raise Refusal("a secret is a dense tensor of real numbers")
        return tree_map_only(Tensor, torch.zeros_like, result)

    def _by_our_own(self, op: Any, args: Any, kwargs: Any) -> Any:
        if guard := look_up(GUARDS, op):
            guard(*args, **kwargs)
        rule, primitive = look_up(RULES, op), look_up(PRIMITIVES, op)
        if op._schema.is_mutable or not (rule or primitive):
            return NotImplemented
        expected = self._expected(op, args, kwargs)
        if not any(output.numel() for output in _tensors(expected)):
            return expected
        if rule:
            named = _checked_call(op, rule, args, kwargs)
            with self:
                result = rule(*args, **named)
            if result is not NotImplemented:
                return self._standing_for(expected, result)
        if primitive is None:
            return NotImplemented
        named = _checked_call(op, primitive, args, kwargs)
        self.memory.record(primitive, args, named, _tensors(expected), secret=True)
        return expected

    def _by_decomposition(self, op: Any, args: Any, kwargs: Any) -> Any:
        is_circular = self._decomposing.count(op) > 1
        if op not in decomposition_table or is_circular or _has_dynamic_shape(op, args):
            raise _missing(op)
        expected = self._expected(op, args, kwargs)
        if not any(output.numel() for output in _tensors(expected)):
            return expected
        self._decomposing.append(op)
        try:
            with self:
                result = decomposition_table[op](*args, **kwargs)
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            raise _missing(op, " with these arguments")
        return self._standing_for(expected, result)

    def _standing_for(self, expected: Any, result: Any) -> Any:
        for dummy, value in zip(tree_leaves(expected), tree_leaves(result), strict=False):
            if dummy is not None and value is not None and dummy.numel():
                self.memory.alias(dummy, value)
        return expected

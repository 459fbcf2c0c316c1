"""The graph of recorded operations, and the backward pass over it.

In CrypTen a tensor is its own node, so it can have only one history. Here a tensor's `grad_fn` is
a `Node`, and a write in place gives the tensor a new one while earlier results keep the old.
"""

import heapq
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from crypten import CrypTensor
from crypten.encoder import FixedPointEncoder
from crypten.gradients import AutogradContext
from crypten.mpc import MPCTensor

from mpcpack._scopes import contents
from mpcpack.compat.dtypes import label_of, set_dtype
from mpcpack.compat.fast.config import setting
from mpcpack.compat.fast.shares import shared, wrapped
from mpcpack.compat.patching import Patch
from mpcpack.compat.stubs import Protocols
from mpcpack.compat.tensors.engine import as_crypten, is_native

Gradient = Callable[[Any], Any]

# Gradients are far smaller than values, and products keep the finer scale of their operands.
GRADIENT_BITS = 28

_class_attributes = vars(CrypTensor)  # its metaclass makes a plain look-up slow
_order = itertools.count()
_backward = Patch("backward-pass", "It recursed, and passed in silence over what it had freed.")


def is_recording() -> bool:
    """False under CrypTen's `no_grad` and under torch's."""
    return _class_attributes["AUTOGRAD_ENABLED"] and torch.is_grad_enabled()


def needs_gradient(value: Any) -> bool:
    return isinstance(value, CrypTensor) and value.requires_grad


def is_computed(tensor: Any) -> bool:
    return tensor.requires_grad and isinstance(tensor.grad_fn, Node)


def tensors_in(values: Iterable[Any], depth: int = 3) -> Iterator[Any]:
    """The tensors among the values, in their lists, and in the variables of their closures."""
    for value in values:
        if isinstance(value, CrypTensor | torch.Tensor):
            yield value
        elif depth and isinstance(value, list | tuple):
            yield from tensors_in(value, depth - 1)
        elif depth and isinstance(value, FunctionType):
            yield from tensors_in(map(contents, value.__closure__ or ()), depth - 1)


def memory_of(tensor: Any) -> torch.Tensor:
    """The torch tensor that holds a secret's share, or a public tensor itself."""
    while not isinstance(tensor, torch.Tensor):
        tensor = tensor._tensor
    return tensor


def locally(name: str, linear: Callable[..., Any], x: Any, *args: Any, bits: Any = None) -> Any:
    """The step in which each party applies a linear function to its share. No gradient."""

    def around(share: torch.Tensor) -> Any:
        if not isinstance(x, MPCTensor):
            return x.new(share)
        encoder = x.encoder if bits is None else FixedPointEncoder(bits)
        return wrapped(shared(type(x._tensor), share, encoder), x.ptype)

    def step(x: Any, *args: Any) -> Any:
        found = linear(memory_of(x), *args)
        return tuple(map(around, found)) if isinstance(found, tuple) else around(found)

    return Protocols.run(name, step, x, *args)


def inherit(result: Any, operands: Iterable[Any]) -> Any:
    """Notes that a result depends on a plain tensor that wants a gradient, which it cannot get."""
    for value in operands:
        if isinstance(value, torch.Tensor):
            if value.requires_grad and is_recording():
                result._meets_plain_parameters = True
        elif "_meets_plain_parameters" in getattr(value, "__dict__", ()):
            result._meets_plain_parameters = True
    return result


def version_of(tensor: Any) -> tuple[int, int]:
    memory = memory_of(tensor)
    return id(memory), 0 if memory.is_inference() else memory._version


def _overwritten(name: str) -> RuntimeError:
    return RuntimeError(
        f"A tensor that the gradient of {name} needs has been modified by an in-place operation. "
        "Write to a clone() of it, or call backward() before the write."
    )


@contextmanager
def _unreadable(tensors: Sequence[Any], name: str) -> Iterator[None]:
    """Inside the block the tensors tell their shapes, and raise if their values are read."""

    class Unreadable(torch.Tensor):
        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func.__name__ not in ("size", "dim", "numel", "nelement", "__len__", "__get__"):
                raise _overwritten(name)
            return super().__torch_function__(func, types, args, kwargs)

    if not all(isinstance(tensor, CrypTensor) for tensor in tensors):
        raise _overwritten(name)
    shares = [tensor.share for tensor in tensors]
    for tensor, share in zip(tensors, shares, strict=True):
        tensor.share = memory_of(share).as_subclass(Unreadable)
    try:
        yield
    finally:
        for tensor, share in zip(tensors, shares, strict=True):
            tensor.share = share


class Node:
    """One result of one operation. `function.backward` gives a gradient for each operand."""

    def __init__(
        self,
        name: str,
        function: Any,
        context: Any,
        operands: Iterable[Any],
        unused: Sequence[Any] = (),
        formula: Gradient | None = None,
    ) -> None:
        self.name, self.function, self.context, self.formula = name, function, context, formula
        self.order = next(_order)
        self.inputs = [_source(operand) for operand in operands]
        saved = list(tensors_in(context.context, 4))
        self.holds_secrets = any(isinstance(tensor, CrypTensor) for tensor in saved)
        used = [tensor for tensor in saved if not any(tensor is other for other in unused)]
        self.versions = [(tensor, version_of(tensor)) for tensor in used]

    @classmethod
    def of_formula(
        cls, name: str, formula: Gradient, operands: Iterable[Any], saved: Iterable[Any]
    ) -> "Node":
        """`formula` gives all operands' gradients, and reads the tensors in `saved`."""
        context = AutogradContext()
        context.save_for_backward(tuple(saved))
        return cls(name, None, context, operands, formula=formula)

    def __repr__(self) -> str:
        return f"<gradient of {self.name}>"

    def run(self, gradient: Any, retain: bool) -> list[tuple[Any, Any]]:
        """Each input that needs a gradient, with that gradient."""
        if self.context is None:
            raise RuntimeError(
                f"Trying to backward through {self.name} a second time, but the first backward() "
                "freed its tensors. Pass retain_graph=True to that call, or detach() the value "
                "that is carried over from one step to the next."
            )
        if changed := [
            tensor for tensor, version in self.versions if version_of(tensor) != version
        ]:
            with _unreadable(changed, self.name):
                gradients = self._gradients(gradient, retain)
        else:
            gradients = self._gradients(gradient, retain)
        pairs = [
            pair for pair in itertools.zip_longest(self.inputs, gradients) if pair[0] is not None
        ]
        if any(gradient is None for _, gradient in pairs):
            raise NotImplementedError(
                f"{self.name} has no gradient for one of its operands. detach() that operand."
            )
        if self.holds_secrets and not retain:
            self.context, self.formula, self.inputs, self.versions = None, None, [], []
        return pairs

    def _gradients(self, gradient: Any, retain: bool) -> Sequence[Any]:
        if self.formula is not None:
            return self.formula(gradient)
        # A function of CrypTen's may rearrange its context, and compute in what it saved.
        context = AutogradContext()
        vars(context).update(vars(self.context))
        if retain:
            context.context = [
                value.clone() if isinstance(value, CrypTensor) else value
                for value in context.context
            ]
        gradients = as_crypten(self.function.backward, context, gradient)
        return gradients if isinstance(gradients, list | tuple) else [gradients]


def _source(operand: Any) -> Any:
    """Where an operand's gradient goes: to its node, to itself if it is a leaf, or nowhere."""
    if not needs_gradient(operand):
        return None
    return operand.grad_fn if isinstance(operand.grad_fn, Node) else operand


def _one_for_each(formulas: Sequence[Gradient], gradient: Any) -> list[Any]:
    return [formula(gradient) for formula in formulas]


def attach(result: Any, name: str, *sources: tuple[Any, Gradient]) -> Any:
    """Makes a secret a function of its sources, each given with the formula for its gradient."""
    tracked = [source for source in sources if needs_gradient(source[0])]
    if tracked and is_recording():
        operands, formulas = zip(*tracked, strict=True)
        result.grad_fn = Node.of_formula(name, partial(_one_for_each, formulas), operands, formulas)
        result.requires_grad = True
    return result


def gradient_bits() -> int:
    return max(setting("encoder", "precision_bits"), GRADIENT_BITS * is_native())


def secret_like(tensor: Any, value: Any, bits: int | None = None) -> Any:
    """The value as a secret of the tensor's kind and, by default, scale."""
    if isinstance(value, CrypTensor):
        return value
    value = torch.as_tensor(value, dtype=None if torch.is_tensor(value) else torch.float64).detach()
    if not isinstance(tensor, MPCTensor):
        return tensor.new(value.to(tensor.dtype))
    bits = bits or tensor.encoder._precision_bits or None
    return set_dtype(MPCTensor(value, device=tensor.device, precision=bits), None)


def _as_gradient(part: Any, tensor: Any) -> Any:
    """A contiguous copy, with the tensor's dtype and a gradient's fractional bits."""
    if not isinstance(part, MPCTensor):
        return part.clone()
    own = part.encoder._precision_bits
    bits = max(own, gradient_bits())

    def shifted(share: torch.Tensor, bits: int) -> torch.Tensor:
        return (share << bits - own).contiguous()

    label = label_of(tensor)
    result = locally("rescale", shifted, part, bits, bits=bits)
    return set_dtype(result, label if label in (float, torch.float64) else torch.float32)


def _first_gradient(tensor: Any, given: Any) -> Any:
    if given is None:
        if tensor.nelement() != 1:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        given = torch.ones(tensor.size(), device=tensor.device)
    given = secret_like(tensor, given, gradient_bits())
    if given.size() == tensor.size():
        return _as_gradient(given, tensor)
    if given.nelement() != 1:
        raise RuntimeError(
            f"backward() got a gradient of shape {list(given.size())} "
            f"for a tensor of shape {list(tensor.size())}."
        )
    return _as_gradient(given.reshape(()).expand(tensor.size()), tensor)


@_backward.instead(CrypTensor, "backward")
def backward(
    self: Any,
    grad_input: Any = None,
    top_node: bool = True,
    *,
    gradient: Any = None,
    retain_graph: bool | None = None,
) -> None:
    """Adds this tensor's gradient to the `grad` of each leaf that it was computed from."""
    if not self.requires_grad and "_meets_plain_parameters" in vars(self):
        raise RuntimeError(
            "backward() reaches only plain torch parameters, and their gradients would be secret, "
            "so nothing would learn. Make them secret on every party before the first call: "
            "mpcpack.encrypt_module(model), or crypten.cryptensor(weight, requires_grad=True)."
        )
    if not self.requires_grad:  # torch raises, but CrypTen's own tests make this call
        logging.getLogger(__name__).warning(
            "This tensor does not require grad, so backward() has nothing to do. It was computed "
            "under no_grad(), by a model in eval() mode, or from no tensor with requires_grad=True."
        )
        return
    waiting: dict[Node, Any] = {}
    newest_first: list[tuple[int, Node]] = []

    def send(source: Any, part: Any) -> None:
        if not isinstance(source, Node):
            if source.requires_grad:
                is_first = source.grad is None
                source.grad = _as_gradient(part, source) if is_first else source.grad.add_(part)
        elif source in waiting:
            waiting[source] = waiting[source].add(part)
        else:
            waiting[source] = part
            heapq.heappush(newest_first, (-source.order, source))

    with CrypTensor.no_grad():
        send(_source(self), _first_gradient(self, gradient if grad_input is None else grad_input))
        while newest_first:
            _, node = heapq.heappop(newest_first)
            for source, part in node.run(waiting.pop(node), bool(retain_graph)):
                send(source, part)

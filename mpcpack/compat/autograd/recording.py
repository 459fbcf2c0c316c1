"""How a call on a CrypTensor gets into the graph."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
from crypten import CrypTensor
from crypten.gradients import FUNCTION_REGISTRY, AutogradContext

from mpcpack.compat.autograd import selections, writes
from mpcpack.compat.autograd.graph import Node, is_recording, needs_gradient, tensors_in
from mpcpack.compat.patching import Method
from mpcpack.compat.products import PRODUCTS

_class_attributes = vars(CrypTensor)
_RESHAPES = ("flatten", "reshape", "squeeze", "unsqueeze", "view")
_VIEWS = frozenset({*_RESHAPES, "expand", "narrow", "permute", "t", "transpose", "unfold"})
# The gradient of each operand reads only the other one.
_BILINEAR = frozenset({*PRODUCTS, "dot", "ger"})
# Methods and their gradient functions do not always agree on what an argument is called.
_OTHER_NAMES = {
    "dim0": "dim1",
    "max_value": "max_val",
    "min_value": "min_val",
    "p": "power",
    "padding": "pad",
    "tensor": "other",
    "value": "other",
    "y": "other",
}


def is_needed(*values: Any) -> bool:
    """Whether an operation on these values is to be recorded."""
    return is_recording() and any(map(needs_gradient, tensors_in(values)))


@cache
def _parameter_names(forward: Method) -> tuple[str, ...]:
    parameters = inspect.signature(forward).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


def _by_position(forward: Method, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments in the order of `forward`'s parameters, which is that of the gradients."""
    names = _parameter_names(forward)
    if "dim0" in kwargs and "dim1" in kwargs:
        kwargs = {"dim0": kwargs["dim0"], "dim2": kwargs["dim1"]}
    kwargs = {
        _OTHER_NAMES[key] if key not in names and _OTHER_NAMES.get(key) in names else key: value
        for key, value in kwargs.items()
    }
    return {name: kwargs[name] for name in names if name in kwargs} | kwargs


def _record(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kwargs = _by_position(function.forward, kwargs) if kwargs else kwargs
    given = tensors_in([*args, *kwargs.values()])
    secrets = [value for value in given if isinstance(value, CrypTensor)]
    context = AutogradContext()
    with CrypTensor.no_grad():
        results = function.forward(context, *args, **kwargs)
    operands = [secret for secret in secrets if context.is_differentiable(secret)]
    wanted = [operand for operand in operands if operand.requires_grad]
    unused = wanted if name in _BILINEAR and len(wanted) == 1 else []

    def attached(result: Any) -> Any:
        if not isinstance(result, CrypTensor) or not context.is_differentiable(result):
            return result
        in_place = any(result is secret for secret in secrets)
        output = result.shallow_copy() if in_place else result
        output.grad_fn = Node(name, function, context, operands, unused)
        output.requires_grad = True
        if in_place:
            writes.record_write(result, ..., output)
        return output

    return tuple(map(attached, results)) if isinstance(results, tuple) else attached(results)


def forward_function(self: Any, name: str, grad_fn: Any, in_place: bool = False) -> Method:
    """The one door to recorded operations: CrypTen's `_get_autograd_forward_function`."""
    # A static method, such as cat, is looked up on a stand-in.
    own = () if "__IS_DUMMY__" in object.__getattribute__(self, "__dict__") else (self,)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if is_needed(*own, *args, *kwargs.values()):
            return _record(name, grad_fn, (*own, *args), kwargs)
        with CrypTensor.no_grad():
            return self.__getattribute__(name)(*args, **kwargs)

    return forward


def recorded(name: str, function: Any, original: Method) -> Method:
    """For a method that is not in CrypTen's registry, which stays open to the program's own."""

    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_needed(self, *args, *kwargs.values()):
            return self._get_autograd_forward_function(name, function, False)(*args, **kwargs)
        return original(self, *args, **kwargs)

    return method


def recorded_indexing(original: Method) -> Method:
    """Python looks `x[i]` up on the class, so it never reached the registered function."""
    select = recorded("__getitem__", FUNCTION_REGISTRY["__getitem__"], original)

    @wraps(original)
    def get_item(self: Any, index: Any) -> Any:
        return writes.link(self, select(self, index)) if is_recording() else original(self, index)

    return get_item


def recorded_parts(name: str, original: Method) -> Method:
    """For `split` and `unbind`."""
    signature = inspect.signature(original)

    @wraps(original)
    def cut(self: Any, *args: Any, **kwargs: Any) -> Any:
        parts = original(self, *args, **kwargs)
        if not is_recording():
            return parts
        if self.requires_grad:
            dim = signature.bind(self, *args, **kwargs).arguments.get("dim", 0)
            selections.attach_parts(self, name, parts, dim)
        return writes.link(self, parts)

    return cut


def attribute_lookup(original: Method) -> Method:
    def special(self: Any, name: str) -> Any:
        if name in _VIEWS:
            view = original(self, name)
            return lambda *args, **kwargs: writes.link(self, view(*args, **kwargs))
        if name.endswith("__") or name == "copy_" or name in CrypTensor.PROTECTED_ATTRIBUTES:
            return original(self, name)
        original(self, name[:-1])  # raises AttributeError if there is no such operation
        return writes.in_place(self, name, lambda: original(self, name))

    @wraps(original)
    def look_up(self: Any, name: str) -> Any:
        if (name in _VIEWS or name[-1:] == "_") and _class_attributes["AUTOGRAD_ENABLED"]:
            return special(self, name)
        return original(self, name)

    return look_up


def enabling_torch_too(original: Method) -> Method:
    @wraps(original)
    @contextmanager
    def enable_grad() -> Iterator[None]:
        with torch.enable_grad(), original():
            yield

    return enable_grad


def unrecorded(original: Method) -> Method:
    """For a result that has no gradient. CrypTen builds it in a clone, which has the operand's."""

    @wraps(original)
    def outside_the_graph(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.requires_grad:
            return original(self, *args, **kwargs)
        with CrypTensor.no_grad():
            return original(self, *args, **kwargs)

    return outside_the_graph


def detach_(self: Any) -> Any:
    """Takes the tensor out of the graph, and makes it a leaf."""
    self.requires_grad, self.grad_fn = False, None
    vars(self).pop("_root", None)
    return self


def state_without_graph(self: Any) -> dict[str, Any]:
    """What is pickled and copied: as in torch, a tensor without its history."""
    state = {key: value for key, value in vars(self).items() if key not in ("_root", "_views")}
    return state | {"grad_fn": None}

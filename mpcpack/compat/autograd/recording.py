"""How a call of one of CrypTen's gradient functions gets into the graph."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import crypten
import torch
from crypten import CrypTensor
from crypten.gradients import AutogradContext
from crypten.mpc import MPCTensor

from mpcpack.compat.autograd import views
from mpcpack.compat.autograd.graph import Node, is_recording, needs_gradient, tensors_in
from mpcpack.compat.fast.products import PRODUCTS
from mpcpack.compat.patching import Method, Patch

# The gradient of each operand reads only the other one.
_BILINEAR = frozenset({*PRODUCTS, "dot", "ger"})
# Methods and their gradient functions do not always agree on what an argument is called.
_OTHER_NAMES = {
    "max_value": "max_val",
    "min_value": "min_val",
    "p": "power",
    "padding": "pad",
    "tensor": "other",
    "value": "other",
    "y": "other",
}

_graph = Patch("recorded-graph", "A tensor was its own node, so a write gave it no new history.")
_comparisons = Patch("comparison-gradients", "They passed, so that of x * (x > 0) was wrong.")
_modes = Patch("grad-modes", "torch.no_grad() had no effect on CrypTensors.")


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
    kwargs = {
        _OTHER_NAMES[key] if key not in names and _OTHER_NAMES.get(key) in names else key: value
        for key, value in kwargs.items()
    }
    return {name: kwargs[name] for name in names if name in kwargs} | kwargs


def record(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
            views.record_write(result, ..., output)
            return result if result.requires_grad else output
        return output

    return tuple(map(attached, results)) if isinstance(results, tuple) else attached(results)


@_graph.instead(CrypTensor, "_get_autograd_forward_function")
def _forward_function(self: CrypTensor, name: str, grad_fn: Any, in_place: bool = False) -> Method:
    """For the kinds of CrypTensor that still go through CrypTen's look-up: all but MPCTensor."""
    # A static method, such as cat, is looked up on a stand-in.
    own = () if "__IS_DUMMY__" in vars(self) else (self,)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if is_needed(*own, *args, *kwargs.values()):
            return record(name, grad_fn, (*own, *args), kwargs)
        with CrypTensor.no_grad():
            return self.__getattribute__(name)(*args, **kwargs)

    return forward


@_graph.around(CrypTensor, "detach")
@_comparisons.around(MPCTensor, "_ltz")
def _unrecorded(original: Method, self: CrypTensor, *args: Any, **kwargs: Any) -> Any:
    """For a result that has no gradient. CrypTen builds it in a clone, which has the operand's."""
    with CrypTensor.no_grad():
        return original(self, *args, **kwargs)


@_graph.instead(CrypTensor, "detach_")
def _detach_(self: CrypTensor) -> CrypTensor:
    """Takes the tensor out of the graph, and makes it a leaf."""
    self.requires_grad, self.grad_fn, self._base = False, None, None
    return self


def _state_without_graph(self: CrypTensor) -> dict[str, Any]:
    """What is pickled and copied: as in torch, a tensor without its history."""
    state = {key: value for key, value in vars(self).items() if key not in views.LINKS}
    return state | {"grad_fn": None}


_graph.sets(CrypTensor, __getstate__=_state_without_graph)


@_modes.around((crypten, CrypTensor), "enable_grad")
@contextmanager
def _enable_grad(original: Method) -> Iterator[None]:
    with torch.enable_grad(), original():
        yield

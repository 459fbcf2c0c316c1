"""Follows a module's parameters through `encrypt()` and whatever else replaces them."""

import weakref
from collections.abc import Iterator
from typing import Any

import crypten
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from mpcpack.compat.patching import Method, Patch

# The module and the name under which each parameter was last listed.
_places: Any = WeakIdKeyDictionary()
_replaced = Patch("replaced-parameters", "An optimizer from before encrypt() held the plain ones.")


def note_places(module: Any) -> None:
    for name, parameter in module._parameters.items():
        if parameter is not None:
            _places[parameter] = weakref.ref(module), name


@_replaced.around(crypten.nn.Module, "named_parameters")
def _named_parameters(original: Method, self: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    note_places(self)
    return original(self, *args, **kwargs)


def is_parameter(tensor: Any) -> bool:
    return tensor in _places


def _successor(parameter: Any) -> Any:
    """What now stands in the parameter's place, which is usually the parameter itself."""
    module, name = _places.get(parameter, (lambda: None, ""))
    return getattr(module(), "_parameters", {}).get(name, parameter)


def require_a_secret_step(optimizer: Any) -> None:
    if not isinstance(optimizer, torch.optim.SGD | torch.optim.Adam | crypten.optim.Optimizer):
        raise NotImplementedError(
            f"{type(optimizer).__name__} cannot step secret parameters. "
            "Use torch.optim.SGD, Adam or AdamW."
        )


def follow(optimizer: Any, *_: Any) -> None:
    """Points an optimizer at the parameters that its model has now."""
    lists = [group["params"] for group in optimizer.param_groups]
    slots = [(params, place) for params in lists for place in range(len(params))]
    for number, (params, place) in enumerate(slots):
        if (new := _successor(old := params[place])) is not old:
            lent = isinstance(_places[old][0](), crypten.nn.Module) and old.grad is not None
            if lent and not isinstance(optimizer, crypten.optim.Optimizer):
                continue  # a torch model that gave CrypTen's its parameter still trains it
            if isinstance(new, crypten.CrypTensor):
                require_a_secret_step(optimizer)
            params[place] = new
            for key in (number, id(old), old):  # as we, CrypTen and torch keep its state
                optimizer.state.pop(key, None)


@_replaced.around(crypten.optim.Optimizer, "zero_grad")
def _zero_grad(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    follow(self)
    return original(self, *args, **kwargs)


_replaced.runs(lambda: register_optimizer_step_pre_hook(follow).remove)

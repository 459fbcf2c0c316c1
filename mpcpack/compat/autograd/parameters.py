"""Follows a module's parameters through `encrypt()` and whatever else replaces them."""

import weakref
from collections.abc import Iterator
from functools import wraps
from typing import Any

import crypten
from torch.utils.weak import WeakIdKeyDictionary

from mpcpack.compat.patching import Method

# The module and the name under which each parameter was last listed.
_places: Any = WeakIdKeyDictionary()


def noting_places(original: Method) -> Method:
    @wraps(original)
    def named_parameters(self: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        for name, parameter in self._parameters.items():
            if parameter is not None:
                _places[parameter] = weakref.ref(self), name
        return original(self, *args, **kwargs)

    return named_parameters


def is_parameter(tensor: Any) -> bool:
    return tensor in _places


def _successor(parameter: Any) -> Any:
    """What now stands in the parameter's place, which is usually the parameter itself."""
    module, name = _places.get(parameter, (lambda: None, ""))
    return getattr(module(), "_parameters", {}).get(name, parameter)


def follow(optimizer: Any, *_: Any) -> None:
    """Points an optimizer at the parameters that its model has now."""
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            if (new := _successor(old)) is old:
                continue
            if isinstance(optimizer, crypten.optim.optimizer.Optimizer):
                group["params"][place] = new
                optimizer.state.pop(id(old), None)
            elif old.grad is None and new.grad is not None:
                raise RuntimeError(
                    f"This {type(optimizer).__name__} holds parameters that its model has since "
                    "replaced, as encrypt() does, so a step would change nothing. "
                    "Use an optimizer from crypten.optim."
                )


def following(original: Method) -> Method:
    @wraps(original)
    def zero_grad(self: Any, *args: Any, **kwargs: Any) -> Any:
        follow(self)
        return original(self, *args, **kwargs)

    return zero_grad

"""What a torch module needs once it holds secrets. It slows every module, so it waits till then."""

import sys
from functools import cache, partial
from typing import Any

import torch
from crypten import CrypTensor
from torch.utils.hooks import BackwardHook

from mpcpack.compat.patching import Method, replace, wrapping


def _assign(original: Method, module: Any, name: str, value: Any) -> None:
    for held in ("_parameters", "_buffers") if isinstance(value, CrypTensor) else ():
        if name in vars(module).get(held, ()):
            vars(module)[held][name] = value
            return
    original(module, name, value)


def _spare_secrets(original: Method, module: Any, change: Method, *args: Any, **kwargs: Any) -> Any:
    """For `to` and its kin. A secret has one device, and its precision is that of the config."""
    hidden = [
        (tensors, name, value)
        for tensors in (module._parameters, module._buffers)
        for name, value in tensors.items()
        if isinstance(value, CrypTensor)
    ]
    if hidden and not change(torch.empty(0)).is_cpu:
        raise TypeError("An encrypted module computes on the CPU, and cannot be moved.")
    for tensors, name, _ in hidden:
        tensors[name] = None
    try:
        return original(module, change, *args, **kwargs)
    finally:
        for tensors, name, value in hidden:
            tensors[name] = value


def _or_secret(is_fake: Method, value: Any) -> bool:
    """Transformers asks whether a mask hides anything, unless the mask's values cannot be read."""
    return isinstance(value, CrypTensor) or is_fake(value)


@cache
def _once_around(owner: Any, name: str, function: Method) -> None:
    replace(owner, name, partial(wrapping, function))


def hold_secrets(around_call: Method, around_backward_hooks: Method) -> None:
    _once_around(torch.nn.Module, "__setattr__", _assign)
    _once_around(torch.nn.Module, "_apply", _spare_secrets)
    _once_around(torch.nn.Module, "_call_impl", around_call)
    _once_around(BackwardHook, "_apply_on_tensors", around_backward_hooks)
    if hasattr(utilities := sys.modules.get("transformers.utils.import_utils"), "is_fake_tensor"):
        _once_around(utilities, "is_fake_tensor", _or_secret)

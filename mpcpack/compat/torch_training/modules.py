"""What a torch module needs once it holds secrets. It slows every module, so it waits till then."""

import sys
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from crypten import CrypTensor
from torch.utils.hooks import BackwardHook

from mpcpack.compat.patching import Method, Wrap, replace, wrapping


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


@cache
def _patch_torch(around_call: Wrap, around_backward_hooks: Wrap) -> None:
    replace(torch.nn.Module, "__setattr__", partial(wrapping, _assign))
    replace(torch.nn.Module, "_apply", partial(wrapping, _spare_secrets))
    replace(torch.nn.Module, "_call_impl", around_call)
    replace(BackwardHook, "_apply_on_tensors", around_backward_hooks)


@cache
def _patch_transformers(utilities: ModuleType) -> None:
    """It asks whether a mask hides anything, unless the mask is one whose values cannot be read."""

    def or_secret(is_fake: Method) -> Method:
        return lambda value: isinstance(value, CrypTensor) or is_fake(value)

    replace(utilities, "is_fake_tensor", or_secret)


def hold_secrets(around_call: Wrap, around_backward_hooks: Wrap) -> None:
    _patch_torch(around_call, around_backward_hooks)
    if hasattr(utilities := sys.modules.get("transformers.utils.import_utils"), "is_fake_tensor"):
        _patch_transformers(utilities)

"""Steps in between a model's own code and torch."""

import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

Handler = Callable[..., Any]  # takes one of torch's functions, and then its arguments


class Intercepting(TorchFunctionMode):
    """Under any mode torch skips its fused attention, which zeroes padding and is not traced."""

    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, *args, **kwargs or {})


@contextmanager
def quietly() -> Iterator[None]:
    """Exporters warn and log about routes that may not even be taken."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def callers() -> Iterator[FrameType]:
    """From the innermost outwards."""
    return (frame for frame, _ in walk_stack(sys._getframe(1)))


def layer_finder(root: nn.Module) -> Callable[[], str]:
    """A function that names the innermost of the model's layers among its callers."""
    names = {id(module): name for name, module in root.named_modules()}

    def running_layer() -> str:
        selves = (id(frame.f_locals.get("self")) for frame in callers())
        return next((names[each] for each in selves if each in names), "")

    return running_layer


def named_layer(name: str) -> str:
    return f"layer {name}" if name else "the model's own forward"


def in_custom_function() -> bool:
    """The forward of an autograd.Function runs with forward gradients off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()

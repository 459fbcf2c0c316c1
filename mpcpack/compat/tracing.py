"""What needs to be changed while torch traces or exports a call."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mpcpack.compat.patching import replacing


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator imports torch's compiler, which takes a second


def _unflatten(x: torch.Tensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
    dim %= x.dim()
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def unflatten_at_any_size() -> AbstractContextManager[None]:
    """The exporter's own bakes in the dummy's sizes, and with them attention's sequence length.

    It is wrapped, not rewritten, since attention calls it where no rewrite reaches.
    """
    return replacing(torch.Tensor, unflatten=_unflatten)


@contextmanager
def without_graph_dumps(model: torch.nn.Module) -> Iterator[None]:
    """The TorchScript exporter turns its log on, prints whole graphs to it, and leaves it on."""
    internals: Any = torch._C
    enable, before = internals._jit_set_onnx_log_enabled, internals._jit_is_onnx_log_enabled()
    try:
        with model.register_forward_pre_hook(lambda *_: enable(False)):
            yield
    finally:
        enable(before)

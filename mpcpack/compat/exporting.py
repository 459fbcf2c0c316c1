"""What torch needs changed while its TorchScript exporter runs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from mpcpack.compat.patching import intercept


def _unflatten(x: torch.Tensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
    dim %= x.dim()
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def unflatten_at_any_size() -> AbstractContextManager[None]:
    """The exporter's own bakes in the dummy's sizes, and with them attention's sequence length.

    It is wrapped, not rewritten, since attention calls it where no rewrite reaches.
    """
    return intercept(torch.Tensor, "unflatten", lambda _: _unflatten)

"""The losses whose own code looks at values, or would lose digits. The others decompose."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.secret.arithmetic import sub
from mpcpack.secret.layout import reshape
from mpcpack.secret.norms import mean_square
from mpcpack.secret.values import Value
from mpcpack.torch_ops.registry import STAND_INS, primitive, rule
from mpcpack.torch_ops.tracing import within

_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


@primitive("mse_loss")
def _mse_loss(x: Value, target: Value, reduction: int = 1) -> Value:
    """No square is formed by itself, so only the answer has to fit."""
    errors = reshape(sub(x, target), (1, -1) if reduction else (-1, 1))
    return mean_square(errors, errors.shape[1] if reduction == 1 else 1)


@rule("binary_cross_entropy")
def _binary_cross_entropy(
    p: Tensor, target: Tensor, weight: Any = None, reduction: int = 1
) -> Tensor:
    def log(x: Tensor) -> Tensor:
        return torch.where(x > 0, x.log(), -100)

    p, target = (within(x, 0, 1, "a probability") for x in (p, target))
    losses = (target - 1) * log(1 - p) - target * log(p)
    return _reduced(losses if weight is None else losses * weight, reduction)


@rule("huber_loss")
def _huber_loss(x: Tensor, target: Tensor, reduction: int = 1, delta: float = 1) -> Tensor:
    """Torch's own squares the large errors too, which may not fit."""
    near = (error := (x - target).abs()).clamp(max=delta)
    return _reduced(near * (error - near / 2), reduction)


@rule("smooth_l1_loss")
def _smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = 1, beta: float = 1) -> Tensor:
    near = (error := (x - target).abs()).clamp(max=beta)
    return _reduced(error - near + near * (near / (2 * beta)) if beta else error, reduction)


@rule("soft_margin_loss")
def _soft_margin_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return _reduced(functional.softplus(-x * target), reduction)


@rule("cosine_embedding_loss")
def _cosine_embedding_loss(
    a: Tensor, b: Tensor, target: Tensor, margin: float = 0, reduction: int = 1
) -> Tensor:
    cosine = functional.cosine_similarity(a, b, -1)
    losses = (1 - cosine) * (target == 1) + (cosine - margin).clamp(min=0) * (target == -1)
    return _reduced(losses, reduction)


def _gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Torch's looks for a negative variance, so it is given stand-ins to check the rest."""
    var = torch.as_tensor(var, dtype=input.dtype)
    ones, stand_in = torch.ones_like, torch.ones_like(var) if var.dim() else 1.0
    functional.gaussian_nll_loss(ones(input), ones(target), stand_in, reduction=reduction)
    var = var.unsqueeze(-1) if var.shape == input.shape[:-1] else var
    var = var + (var.clamp(min=eps) - var).detach()
    losses = (var.log() + (input - target).square() / var + full * math.log(math.tau)) / 2
    return _reduced(losses, _REDUCTIONS[reduction])


STAND_INS[functional.gaussian_nll_loss] = _gaussian_nll_loss

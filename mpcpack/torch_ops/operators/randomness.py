"""Random numbers. No party knows those that a call on a secret draws, a dropout mask included."""

from typing import Any

import crypten
import torch
from torch import Tensor

from mpcpack.secret.values import Value
from mpcpack.torch_ops.registry import primitive, rule


@primitive("rand")
def _rand(size: list[int], *, dtype: Any = None, results: Any) -> Value:
    return crypten.rand(results[0].shape.numel())


rule("rand_like")(lambda x, *, dtype=None: torch.rand(x.shape))
rule("uniform")(lambda x, low=0.0, high=1.0: torch.rand(x.shape) * (high - low) + low)
rule("bernoulli")(lambda x, p=None: torch.rand(x.shape) < (x if p is None else p))


def _open_interval(size: Any) -> Tensor:
    """Uniform in (0, 1], where a logarithm is finite."""
    return 1 - torch.rand(size)


@rule("randn")
def _box_muller(size: Any, *, dtype: Any = None) -> Tensor:
    radius = (-2 * _open_interval(size).log()).relu().sqrt()
    return radius * (torch.rand(size) * torch.pi * 2).cos()


rule("randn_like")(lambda x, *, dtype=None: torch.randn(x.shape))
rule("normal_functional")(lambda x, mean=0.0, std=1.0: torch.randn(x.shape) * std + mean)
rule("exponential")(lambda x, rate=1.0: (-_open_interval(x.shape).log()).relu() / rate)


@rule("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def _normal(mean: Any, std: Any = 1.0) -> Tensor:
    return torch.randn_like(torch.as_tensor(mean) + std) * std + mean

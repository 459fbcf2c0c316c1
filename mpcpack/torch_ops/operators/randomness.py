"""Random numbers. No party knows those that a call on a secret draws, a dropout mask included."""

import math
from typing import Any

import crypten
import torch

from mpcpack.secret import curves, powers
from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.comparisons import relu
from mpcpack.secret.layout import reshape
from mpcpack.secret.scales import common_bits, with_bits
from mpcpack.secret.values import Secret, Value, precision
from mpcpack.torch_ops.registry import primitive, rule
from mpcpack.torch_ops.tracing import within

_FIRST_DITHER = 2.0**-8  # of the deviation; it adds a millionth to the variance
_SPARE_BITS = 4  # by which a dither is finer than what it fills, so that it fills it evenly


def _uniform(shape: torch.Size) -> Secret:
    return reshape(crypten.rand(shape.numel()), shape)


primitive("rand")(lambda size, *, dtype=None, results: _uniform(results[0].shape))
rule("rand_like")(lambda x, *, dtype=None: torch.rand(x.shape))
rule("uniform")(lambda x, low=0.0, high=1.0: torch.rand(x.shape) * (high - low) + low)
rule("exponential")(lambda x, rate=1.0: (-(1 - torch.rand(x.shape)).log()).relu() / rate)


@rule("bernoulli")
def _bernoulli(x: torch.Tensor, p: Any = None) -> torch.Tensor:
    return torch.rand(x.shape) < within(x if p is None else p, 0, 1, "a probability")


def _box_muller(shape: torch.Size) -> Secret:
    radius = powers.sqrt(relu(mul(powers.log(sub(1, _uniform(shape))), -2)))
    return mul(radius, curves.cos(mul(_uniform(shape), math.tau)))


primitive("randn")(lambda size, *, dtype=None, results: _box_muller(results[0].shape))
rule("randn_like")(lambda x, *, dtype=None: torch.randn(x.shape))


@primitive("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def _normal(mean: Value, std: Value = 1.0, *, results: Any) -> Secret:
    """Every unit of the result can occur, so its last digits say nothing of the mean's.

    A standard draw times `std` lies on a grid of `std` units. Ever narrower uniform draws fill the
    gaps, until their own grid is finer than the result's.
    """
    shape, bits = results[0].shape, max(common_bits(mean, std), precision())
    largest = 2.0 ** (62 - bits)  # not `std` itself, or the dealer would learn its size
    noise, width = mul(with_bits(_box_muller(shape), bits), std), _FIRST_DITHER
    while True:
        noise = add(noise, mul(with_bits(sub(_uniform(shape), 0.5), bits), mul(std, width)))
        if largest * width * 2.0 ** (bits - precision() + _SPARE_BITS) <= 1:
            return add(mean, noise)
        width /= 2.0 ** max(precision() - _SPARE_BITS, 1)


rule("normal_functional")(lambda x, mean=0.0, std=1.0: torch.normal(x.detach() * 0 + mean, std))

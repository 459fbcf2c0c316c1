"""The kinds of value in a converted model, and how a secret one gets its gradient.

A secret is a fixed-point number, or a *whole* one, which has no fractional bits. Comparisons give
whole secrets. A product with one needs no truncation, so it is exact and cannot fail.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias, TypeVar

import crypten
import torch
from crypten.encoder import FixedPointEncoder

from mpcpack.compat.autograd.graph import attach
from mpcpack.torch_ops import engines as engine

Value: TypeAlias = Any
"""A torch tensor or a CrypTensor. Most functions take Python numbers too."""

Gradient: TypeAlias = Callable[[Value], Value]
Function = TypeVar("Function", bound=Callable[..., Any])

# Stands for an infinity, or for a float's largest value, where one meets a secret.
INFINITY = 2.0**30


def fused(name: str) -> Callable[..., Any] | None:
    """The engine's own protocol for a step, if it has one. It gives no gradient."""
    return engine.current().fused.get(name)


def unless_fused(name: str) -> Callable[[Function], Function]:
    """Marks a function of secrets, with no gradient, for which the engine may have a protocol."""

    def decorate(function: Any) -> Any:
        return wraps(function)(lambda *args, **named: (fused(name) or function)(*args, **named))

    return decorate


def is_secret(*values: Value) -> bool:
    """Whether any of the values is secret."""
    return any(isinstance(value, crypten.CrypTensor) for value in values)


def precision() -> int:
    return int(crypten.cfg.encoder.precision_bits)


def fraction_bits(secret: Value) -> int:
    return int(secret.encoder.scale).bit_length() - 1


def is_whole(value: Value) -> bool:
    return is_secret(value) and value.encoder.scale == 1


def reinterpret(secret: Value, bits: int) -> Value:
    """The same shares, read with another number of fractional bits."""
    result = secret.shallow_copy()
    result._tensor = result._tensor.shallow_copy()
    result.encoder = FixedPointEncoder(bits)
    return result


def fixed(value: Value) -> Value:
    """Gives a whole secret its fractional bits. Other values pass through."""
    return reinterpret(value.mul(2 ** precision()), precision()) if is_whole(value) else value


def widened(value: Value) -> Value:
    """Half floats become float32, and integers that torch cannot compute in int64."""
    if not torch.is_tensor(value):
        return value
    if value.dtype is torch.uint64 and (value.long() < 0).any():
        raise ValueError("uint64 values of 2^63 and more are not supported")
    if value.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return value.long()
    return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value


def representable(public: Value) -> torch.Tensor:
    """A public value as float64, with INFINITY for whatever the ring cannot hold."""
    numbers = torch.as_tensor(public, dtype=torch.float64).detach().contiguous()
    too_large = numbers.abs() >= 2.0 ** (60 - precision())
    return torch.where(too_large, numbers.sign() * INFINITY, numbers)


def lift(value: Value) -> Value:
    """The value as a fixed-point secret."""
    return fixed(value) if is_secret(value) else crypten.cryptensor(representable(value))


def differentiable(result: Value, *sources: tuple[Value, Gradient]) -> Value:
    """Makes a new secret a function of its sources, each given with its gradient.

    CrypTen's own gradients spend rounds on operands that need none.
    """
    return attach(result, "this operation", *sources)

"""Public values where they meet secrets."""

from typing import Any

import numpy as np
import torch

from mpcpack.secret.values import Public, Value, precision

# Stands for an infinity, or for a float's largest value, where one meets a secret.
INFINITY = 2.0**30
_MEANT_AS_INFINITE = 1e30


def widened(value: Value) -> Value:
    """Half floats become float32, and integers that torch cannot compute in int64."""
    if not torch.is_tensor(value):
        return value
    if value.dtype is torch.uint64 and (value.long() < 0).any():
        raise ValueError("uint64 values of 2^63 and more are not supported")
    if value.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return value.long()
    return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value


def as_public(value: Any) -> torch.Tensor:
    """A public value as int64 if its type is whole, and otherwise as float64."""
    if not isinstance(value, torch.Tensor):
        is_long = isinstance(value, int) and abs(value) >= 2**63
        value = torch.from_numpy(np.array(float(value) if is_long else value))
    if value.is_complex():
        raise TypeError("A secret is real, and cannot be combined with a complex number.")
    return value.detach().to(torch.float64 if value.is_floating_point() else torch.int64)


def representable(public: Value, bits: int | None = None) -> torch.Tensor:
    """A public value as float64, with INFINITY for an infinity and for a mask's low scores."""
    numbers = as_public(public).double()
    bits = precision() if bits is None else bits
    if (numbers.abs() < (limit := 2.0 ** (63 - bits))).all():
        return numbers
    if numbers.isnan().any():
        raise ValueError("Cannot combine a secret with NaN: fixed point has none.")
    if ((numbers >= limit) & (numbers < _MEANT_AS_INFINITE)).any():
        raise ValueError(
            f"Cannot combine a secret with a public value of {limit:.2g} or more: the ring does "
            "not hold it. Work in larger units, or write math.inf if that is what you mean."
        )
    infinity = min(INFINITY, 2.0 ** (59 - max(bits, precision())))
    return torch.where(numbers.abs() >= limit, numbers.sign() * infinity, numbers)


def is_fractional(value: Value) -> bool:
    """Whether a public value's type has fractions. Its digits must not decide a secret's scale."""
    return not isinstance(value, int) and as_public(value).is_floating_point()


def encoded(public: Public, bits: int) -> torch.Tensor:
    """The nearest ring elements."""
    numbers = as_public(public)
    if numbers.is_floating_point() or (bits and (numbers.abs() >> 63 - bits).any()):
        return (representable(numbers, bits) * 2.0**bits).round().long()
    return numbers << bits

"""What a secret is: a share, and a number of fractional bits.

A *whole* secret has none. Comparisons give whole secrets, and a product with one needs no
truncation.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from crypten import CrypTensor
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor

from mpcpack.compat.autograd.graph import GRADIENT_BITS, attach
from mpcpack.compat.fast.config import setting

Secret: TypeAlias = MPCTensor
Public: TypeAlias = torch.Tensor | float
Value: TypeAlias = Any
"""A `Secret` or a `Public`, told apart by `is_secret`."""

Gradient: TypeAlias = Callable[[Secret], Secret]


_attribute = object.__getattribute__  # a CrypTensor's own look-up is slow


def is_secret(*values: Value) -> bool:
    """Whether any of the values is secret."""
    return any([issubclass(type(value), CrypTensor) for value in values])  # noqa: C419  (quicker)


def precision() -> int:
    return int(setting("encoder", "precision_bits"))


def gradient_precision() -> int:
    """On either engine, since the native protocols compute with it."""
    return max(precision(), GRADIENT_BITS)


def parts(secret: Secret) -> tuple[torch.Tensor, int]:
    """This party's share, and its fractional bits."""
    inner = _attribute(secret, "_tensor")
    if type(inner) is not ArithmeticSharedTensor:
        raise TypeError(
            "This needs an arithmetic tensor. Convert it: x.to(crypten.mpc.arithmetic)."
        )
    return inner._tensor, inner.encoder._precision_bits


def fraction_bits(secret: Secret) -> int:
    return parts(secret)[1]


def is_whole(value: Value) -> bool:
    return is_secret(value) and not _attribute(value, "_tensor").encoder._precision_bits


def differentiable(result: Secret, *sources: tuple[Value, Gradient]) -> Secret:
    """Makes a new secret a function of its sources, each given with its gradient."""
    return attach(result, "this operation", *sources)

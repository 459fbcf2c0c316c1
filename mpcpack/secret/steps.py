"""Steps, the functions that compute on shares, and their ways to and from a secret."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, TypeVar

import numpy as np
import torch
from crypten.encoder import FixedPointEncoder
from crypten.mpc import arithmetic
from crypten.mpc.primitives import ArithmeticSharedTensor

from mpcpack import protocols
from mpcpack.compat.fast.shares import is_first_party, shared, wrapped
from mpcpack.compat.stubs import Protocols
from mpcpack.protocols.operations import Share, as_array
from mpcpack.secret.publics import encoded
from mpcpack.secret.values import Secret, Value, is_secret, parts, precision

Function = TypeVar("Function", bound=Callable[..., Any])


def step(name: str) -> Callable[[Function], Function]:
    """Marks a function of shares, which observers see. It has no gradient, and calls no other."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def observed(*operands: Any) -> Any:
            __tracebackhide__ = True
            return Protocols.run(name, function, *operands)

        return observed

    return decorate


def ring(secret: Secret) -> tuple[Share, int]:
    """`parts`, for a protocol."""
    share, bits = parts(secret)
    return as_array(share), bits


def fixed_ring(secret: Secret) -> tuple[Share, int]:
    """`ring`, with fractional bits even if the secret is whole."""
    share, bits = ring(secret)
    return (share, bits) if bits else (share << precision(), precision())


def ring_rows(secret: Secret, read: Callable[..., tuple[Share, int]] = ring) -> tuple[Share, int]:
    """As a matrix whose rows run along the last axis."""
    share, bits = read(secret)
    if not share.shape[-1]:
        raise IndexError("Cannot reduce over a dimension of size zero.")
    return share.reshape(-1, share.shape[-1]), bits


_encoder = cache(FixedPointEncoder)


def from_share(share: torch.Tensor, bits: int) -> Secret:
    return wrapped(shared(ArithmeticSharedTensor, share, _encoder(bits)), arithmetic)


def from_ring(share: Share, shape: Sequence[int], bits: int) -> Secret:
    return from_share(torch.from_numpy(np.ascontiguousarray(share).reshape(shape)), bits)


def elementwise(
    name: str, protocol: Callable[..., Share], *constants: Any
) -> Callable[..., Secret]:
    """The step for `protocol(operations, share, bits, ...)`, whose result has as many bits."""

    @step(name)
    def apply(x: Secret, *arguments: Any) -> Secret:
        share, bits = fixed_ring(x)
        result = protocols.current().as_one(protocol, share, bits, *constants, *arguments)
        return from_ring(result, x.shape, bits)

    return apply


def rowwise(name: str, protocol: Callable[..., Share]) -> Callable[..., Secret]:
    """Likewise for a protocol that takes each row along the last axis to a new row."""

    @step(name)
    def apply(x: Secret, *arguments: Any) -> Secret:
        rows, bits = ring_rows(x, fixed_ring)
        result = protocols.current().as_one(protocol, rows, bits, *arguments)
        return from_ring(result, (*x.shape[:-1], result.shape[-1]), bits)

    return apply


def share_with(value: Value, bits: int) -> torch.Tensor:
    """For a step: a share with at least the value's own fractional bits. Rank 0 holds a public."""
    if not is_secret(value):
        return encoded(value, bits) * is_first_party()
    share, own = parts(value)
    return share if own == bits else share << bits - own


@step("require_within")
def require_within(x: Secret, low: float, high: float, what: str) -> tuple[()]:
    """Tells the range check that torch refuses an x outside these bounds. It sends nothing."""
    return ()

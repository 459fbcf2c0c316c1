"""A secret as a share and a scale, the steps that compute on those, and public values beside them.

A secret is a fixed-point number, or a *whole* one, which has no fractional bits. Comparisons give
whole secrets, and a product with one needs no truncation. A result has the finer scale of its
operands, which is how a gradient keeps its extra bits.
"""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from crypten import CrypTensor
from crypten.encoder import FixedPointEncoder
from crypten.mpc import MPCTensor, arithmetic
from crypten.mpc.primitives import ArithmeticSharedTensor

from mpcpack import protocols
from mpcpack.compat.autograd.graph import GRADIENT_BITS, attach
from mpcpack.compat.fast.config import setting
from mpcpack.compat.fast.shares import is_first_party, shared
from mpcpack.compat.fast.tensors import wrapped
from mpcpack.compat.stubs import Protocols
from mpcpack.protocols.operations import Share, as_array

Secret: TypeAlias = MPCTensor
Public: TypeAlias = torch.Tensor | float
Value: TypeAlias = Any
"""A `Secret` or a `Public`, told apart by `is_secret`."""

Gradient: TypeAlias = Callable[[Secret], Secret]
Function = TypeVar("Function", bound=Callable[..., Any])

# Stands for an infinity, or for a float's largest value, where one meets a secret.
INFINITY = 2.0**30
_MEANT_AS_INFINITE = 1e30

_attribute = object.__getattribute__  # a CrypTensor's own look-up is slow


def step(name: str) -> Callable[[Function], Function]:
    """Marks a function of shares, which observers see. It has no gradient, and calls no other."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def observed(*operands: Any) -> Any:
            __tracebackhide__ = True
            return Protocols.run(name, function, *operands)

        return observed

    return decorate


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


def fraction_bits(secret: Secret) -> int:
    return parts(secret)[1]


def is_whole(value: Value) -> bool:
    return is_secret(value) and not _attribute(value, "_tensor").encoder._precision_bits


@step("reinterpret")
def reinterpret(secret: Secret, bits: int) -> Secret:
    """The same shares, read with another number of fractional bits."""
    return from_share(parts(secret)[0], bits)


@step("rescale")
def _rescale(secret: Secret, bits: int) -> Secret:
    share, own = parts(secret)
    if bits > own:
        return from_share(share << bits - own, bits)
    return from_ring(protocols.current().shift(as_array(share), own - bits), share.shape, bits)


def with_bits(secret: Secret, bits: int) -> Secret:
    """The same value with so many fractional bits. Fewer take a truncation."""
    if fraction_bits(secret) == bits:
        return secret
    return differentiable(_rescale(secret, bits), (secret, lambda grad: grad))


def fixed(value: Value) -> Value:
    """Gives a whole secret its fractional bits. Other values pass through."""
    return with_bits(value, precision()) if is_whole(value) else value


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


def common_bits(*values: Value) -> int:
    """The fractional bits that hold all of these values."""
    bits = max([fraction_bits(value) for value in values if is_secret(value)], default=0)
    if bits or not any(is_fractional(value) for value in values if not is_secret(value)):
        return bits
    return precision()


def share_with(value: Value, bits: int) -> torch.Tensor:
    """For a step: a share with at least the value's own fractional bits. Rank 0 holds a public."""
    if not is_secret(value):
        return encoded(value, bits) * is_first_party()
    share, own = parts(value)
    return share if own == bits else share << bits - own


@step("lift")
def _lift(public: Public, bits: int) -> Secret:
    return from_share(share_with(public, bits).contiguous(), bits)


def lift(value: Value, bits: int | None = None) -> Secret:
    """The value as a secret, by default one with fractional bits."""
    if is_secret(value):
        return fixed(value) if bits is None else with_bits(value, bits)
    return _lift(value, precision() if bits is None else bits)


@step("require_within")
def require_within(x: Secret, low: float, high: float, what: str) -> tuple[()]:
    """Tells the range check that torch refuses an x outside these bounds. It sends nothing."""
    return ()


def differentiable(result: Secret, *sources: tuple[Value, Gradient]) -> Secret:
    """Makes a new secret a function of its sources, each given with its gradient."""
    return attach(result, "this operation", *sources)

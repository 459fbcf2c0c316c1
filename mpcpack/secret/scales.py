"""Changing a secret's number of fractional bits.

A result has the finer scale of its operands, which is how a gradient keeps its extra bits.
"""

from mpcpack import protocols
from mpcpack.protocols.operations import as_array
from mpcpack.secret import values
from mpcpack.secret.publics import is_fractional
from mpcpack.secret.steps import from_ring, from_share, share_with, step
from mpcpack.secret.values import Public, Secret, Value, is_secret, precision


@step("reinterpret")
def reinterpret(secret: Secret, bits: int) -> Secret:
    """The same shares, read with another number of fractional bits."""
    return from_share(values.parts(secret)[0], bits)


@step("rescale")
def _rescale(secret: Secret, bits: int) -> Secret:
    share, own = values.parts(secret)
    if bits > own:
        return from_share(share << bits - own, bits)
    return from_ring(protocols.current().shift(as_array(share), own - bits), share.shape, bits)


def with_bits(secret: Secret, bits: int) -> Secret:
    """The same value with so many fractional bits. Fewer take a truncation."""
    if values.fraction_bits(secret) == bits:
        return secret
    return values.differentiable(_rescale(secret, bits), (secret, lambda grad: grad))


def fixed(value: Value) -> Value:
    """Gives a whole secret its fractional bits. Other values pass through."""
    return with_bits(value, precision()) if values.is_whole(value) else value


def common_bits(*operands: Value) -> int:
    """The fractional bits that hold all of these values."""
    bits = max([values.fraction_bits(value) for value in operands if is_secret(value)], default=0)
    if bits or not any(is_fractional(value) for value in operands if not is_secret(value)):
        return bits
    return precision()


@step("lift")
def _lift(public: Public, bits: int) -> Secret:
    return from_share(share_with(public, bits).contiguous(), bits)


def lift(value: Value, bits: int | None = None) -> Secret:
    """The value as a secret, by default one with fractional bits."""
    if is_secret(value):
        return fixed(value) if bits is None else with_bits(value, bits)
    return _lift(value, precision() if bits is None else bits)

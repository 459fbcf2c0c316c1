"""Truncation, and products of two secrets value by value.

Both rest on one fact. If x is under LIMIT in size, then over the integers x + LIMIT is the sum of
its two signed shares, plus 2^64 if both are negative.
"""

from collections.abc import Sequence

import numpy as np

from mpcpack.protocols.operations import LIMIT, Share
from mpcpack.protocols.ring import shifted
from mpcpack.protocols.two_party import gilboa, loops
from mpcpack.protocols.two_party.gilboa import Term
from mpcpack.protocols.two_party.loops import Wide
from mpcpack.protocols.two_party.transfers import Transfers

_SIGN = 63
# x times the peer's y, with a sign bit that weighs -2^63, and each wrap times the other factor.
_WIDE = (
    *gilboa.binary(_SIGN),
    Term(0, _SIGN, 1, _SIGN),
    Term(0, _SIGN, 2, 64),
    Term(1, _SIGN, 3, 64),
)


def _raised(transfers: Transfers, x: Share) -> Share:
    return x + LIMIT * transfers.link.is_first


def _wraps(transfers: Transfers, raised: Share, bits: int) -> Share:
    """Shares modulo 2^bits of whether both shares are negative."""
    signs = shifted(raised.reshape(-1), _SIGN)
    return gilboa.one_way(transfers, gilboa.binary(1), signs, signs, bits).reshape(raised.shape)


def _rounding(low: Share, shift: int, is_first: bool) -> np.ndarray:
    """One party rounds down and the other up, which has no bias if the shares are random."""
    return (low << 64 - shift != 0) & (not is_first)


def truncate(transfers: Transfers, x: Share, shifts: Sequence[int]) -> list[Share]:
    link = transfers.link
    # A share may be far from random, as that of a public number is.
    raised = _raised(transfers, x) + link.common.draw(x.shape) * (1 if link.is_first else -1)
    wraps = _wraps(transfers, raised, max(shifts))
    return [
        (raised >> shift)
        + _rounding(raised, shift, link.is_first)
        + (wraps << 64 - shift)
        - (LIMIT >> shift) * link.is_first
        for shift in shifts
    ]


def lift(transfers: Transfers, x: Share, bits: int) -> Share:
    """The high words that extend the shares of x to shares modulo 2^(64 + bits)."""
    raised = _raised(transfers, x)
    borrow = raised.view(np.uint64) < x.view(np.uint64)
    return _wraps(transfers, raised, bits) + (raised >> _SIGN) - borrow


def lower(low: Share, high: Share, shift: int, is_first: bool) -> Share:
    """From shares modulo 2^(64 + shift) to those of the quotient, which cannot wrap."""
    return shifted(low, shift) + (high << 64 - shift) + _rounding(low, shift, is_first)


def cross_terms(transfers: Transfers, x: Share, y: Share) -> Share:
    """Shares of x0 y1 + x1 y0."""
    shares = gilboa.products(transfers, gilboa.binary(64), x.reshape(-1), y.reshape(-1), 64)
    return (shares[0, 0] + shares[1, 0]).reshape(x.shape)


def cross_terms_with_itself(transfers: Transfers, x: Share) -> Share:
    """Those of the rows' dot products with one another: one matrix, and its transpose."""
    link, shape = transfers.link, (*x.shape[:-1], *x.shape[-2:])
    left, right = (np.broadcast_to(np.expand_dims(x, axis), shape).reshape(-1) for axis in (-2, -3))
    own = left if link.is_first else right
    half = gilboa.one_way(transfers, gilboa.binary(64), own, own, 64).reshape(shape).sum(-1)
    return half + half.swapaxes(-1, -2)


def _whole_product(x: Share, y: Share) -> Wide:
    (x_low, x_high), (y_low, y_high) = ((each & 0xFFFFFFFF, each >> 32) for each in (x, y))
    first = x_high * y_low + shifted(x_low * y_low, 32)
    second = x_low * y_high + (first & 0xFFFFFFFF)
    high = x_high * y_high + (first >> 32) + (second >> 32)
    return (x * y).view(np.uint64), high.view(np.uint64)


def wide_dot(transfers: Transfers, x: Share, y: Share, shift: int) -> Share:
    """The sum of x y over the first axis, modulo 2^(64 + shift) and then over 2^shift."""
    is_first = transfers.link.is_first
    s, t = (_raised(transfers, each).reshape(-1) for each in (x, y))
    values = np.stack([t, -t, t * (s < 0), s * (t < 0)])
    shares = gilboa.products(transfers, _WIDE, np.stack([s, t]), values, 64 + shift).view(np.uint64)
    low, high = loops.add(loops.add(tuple(shares[0]), tuple(shares[1])), _whole_product(s, t))
    low, high = loops.total((low.reshape(x.shape), high.reshape(x.shape)))
    # That was (x + LIMIT) (y + LIMIT).
    excess = (_raised(transfers, x + y) << 62 - shift).sum(0)
    return lower(low.view(np.int64), high.view(np.int64), shift, is_first) - excess

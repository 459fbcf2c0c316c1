"""Wider shares, and products of two secrets value by value.

If x is under LIMIT in size, then over the integers x + LIMIT is the sum of its two signed shares,
plus 2^64 if both are negative.
"""

import numpy as np

from mpcpack.protocols.operations import LIMIT, Share
from mpcpack.protocols.ring import shifted
from mpcpack.protocols.two_party import gilboa, loops
from mpcpack.protocols.two_party.gilboa import Term
from mpcpack.protocols.two_party.transfers import Transfers
from mpcpack.protocols.wide_ring import Wide, is_under, times

# x times the peer's y, with a sign bit that weighs -2^63, and each wrap times the other factor.
_WIDE = (*gilboa.binary(63), Term(0, 63, 1, 63), Term(0, 63, 2, 64), Term(1, 63, 3, 64))


def _raised(transfers: Transfers, x: Share) -> Share:
    return x + LIMIT * transfers.link.is_first


def lift(transfers: Transfers, x: Share, bits: int) -> Wide:
    """Extends the shares of x to shares modulo 2^(64 + bits)."""
    if bits <= 0:
        return Wide(x, np.zeros(x.shape, np.int8))
    raised = _raised(transfers, x)
    wraps = gilboa.one_way(transfers, shifted(raised, 63), 1, bits)
    return Wide(x, wraps + (raised >> 63) - is_under(raised, x))


def narrow(transfers: Transfers, x: Share, y: Share) -> Share:
    shares = gilboa.products(transfers, gilboa.binary(64), x.reshape(-1), y.reshape(-1), 64)
    return x * y + (shares[0, 0] + shares[1, 0]).reshape(x.shape)


def gram(transfers: Transfers, x: Share) -> Share:
    """The rows' dot products with one another. One cross term is the transpose of the other."""
    left, right = np.broadcast_arrays(x[..., :, None, :], x[..., None, :, :])
    half = gilboa.one_way(transfers, left if transfers.link.is_first else right, 64, 64).sum(-1)
    return (left * right).sum(-1) + half + half.swapaxes(-1, -2)


def wide_dot(transfers: Transfers, x: Share, y: Share, bits: int) -> Wide:
    """The sum of x y over the first axis, modulo 2^(64 + bits), with no round to lift them."""
    s, t = (_raised(transfers, each).reshape(-1) for each in (x, y))
    values = np.stack([t, -t, t * (s < 0), s * (t < 0)])
    chosen, offered = gilboa.products(transfers, _WIDE, np.stack([s, t]), values, 64 + bits)
    raised = times(Wide.of(s), Wide.of(t)).plus(Wide(*chosen)).plus(Wide(*offered))
    # That is x y + LIMIT (x + y + LIMIT).
    product = raised.plus(Wide.of(-_raised(transfers, x + y).reshape(-1)).up(62))
    return loops.total(Wide(product.low.reshape(x.shape), product.high.reshape(x.shape)))

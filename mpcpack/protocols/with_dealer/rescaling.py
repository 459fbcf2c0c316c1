"""Scales a convolution's result by channel, as BatchNorm does, without opening it again.

Its truncation has opened it already: it is a public number, less parts of a mask that the dealer
knows. So only the factors, and whatever was added to each channel since, are left to open.
"""

from collections.abc import Sequence

import crypten.communicator
import numpy as np

from mpcpack.protocols.operations import LIMIT
from mpcpack.protocols.ring import shifted
from mpcpack.protocols.with_dealer.dealer import Corrections, Dealer, recipe
from mpcpack.protocols.with_dealer.party import Party, Truncation
from mpcpack.protocols.with_dealer.products import deal_shifts, shift_opened

# Below this, opening the result again costs less than the round that would save it.
FEWEST_ELEMENTS = 4096
_FEWEST_FOR_EACH_FACTOR = 4


@recipe
def deal_rescaling(
    dealer: Dealer, shape: Sequence[int], factors: Sequence[int], shift: int
) -> Corrections:
    mask = dealer.convolution_mask.reshape(shape)
    np.broadcast_to(a := dealer.random(factors), shape)  # raises unless they fit
    b = dealer.random(factors)
    part = shifted(mask, 63)
    yield dealer.correction(np.multiply(part, b, out=part))
    part = shifted(mask, shift)
    part -= a
    part *= b
    part += dealer.random(shape)
    yield from deal_shifts(dealer, part.reshape(-1), [shift])


def rescale(
    party: Party, last: Truncation, x: np.ndarray, offset: np.ndarray, y: np.ndarray
) -> np.ndarray:
    """x y, truncated, where x is the last convolution's result plus an offset of y's shape.

    With y = d + b that is x d + x b, and x is linear in what is opened and what the dealer knows.
    It uses `last` up.
    """
    shift = last.shift
    party.ask("rescaling", x.shape, y.shape, shift)
    a, b = party.random(y.shape), party.random(y.shape)
    e, d = party.open(offset - a, y - b)
    lifted = np.add(last.opened, LIMIT, out=last.opened)
    result = shifted(lifted, shift)
    result += e - (LIMIT >> shift)
    result *= b
    wrapped = np.multiply(party.dealt(x.shape), lifted >= 0, out=lifted)
    result += np.left_shift(wrapped, 64 - shift, out=wrapped)
    result += np.multiply(x, d, out=wrapped)
    result += party.random(x.shape)
    return shift_opened(party, party.open(result)[0], [shift])[0]


def try_rescale(party: Party, x: np.ndarray, y: np.ndarray, shift: int) -> np.ndarray | None:
    """None unless x is such a result on every rank, which takes a round to find out."""
    last = party.last_convolution
    if last is None or (x.shape, shift) != (last.result.shape, last.shift) or y.ndim > x.ndim:
        return None
    y = y.reshape((1,) * (x.ndim - y.ndim) + y.shape)
    fits = all(size in (1, whole) for size, whole in zip(y.shape, x.shape, strict=True))
    if not fits or x.size < max(FEWEST_ELEMENTS, _FEWEST_FOR_EACH_FACTOR * y.size):
        return None
    party.last_convolution = None
    added = np.subtract(x, last.result, out=last.result)
    offset = added[tuple(map(slice, y.shape))]
    [votes] = party.open(np.array([(added == offset).all()], np.int64))
    if votes.item() != crypten.communicator.get().get_world_size():
        return None
    return rescale(party, last, x, offset, y)

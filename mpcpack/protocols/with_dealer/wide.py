"""Products modulo 2^(64 + shift), whose results may fill the ring.

The parties open e = x - a. Over the integers x = e' + a + 2^64 w t, with a read as signed and t its
top bit: e' and the bit w are public, since |x| < 2^62. So shares of t, and of a with its high word,
give x its high word. Only `shift` bits of those count, and they travel in the narrowest lanes.
"""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpcpack.protocols.ring import result_shape
from mpcpack.protocols.wide_ring import Wide, flat, is_under, wide_bilinear
from mpcpack.protocols.with_dealer import loops
from mpcpack.protocols.with_dealer.dealer import Corrections, Dealer, chunks, recipe, require_size
from mpcpack.protocols.with_dealer.loops import TRIPLE_ROWS
from mpcpack.protocols.with_dealer.party import MaskHolder
from mpcpack.protocols.with_dealer.products import Opened, View


class Lanes:
    """Numbers modulo 2^16, 2^32 or 2^64, side by side in words."""

    def __init__(self, shift: int) -> None:
        self.size = 2 if shift <= 16 else 4 if shift <= 32 else 8
        self.dtype = np.dtype(f"i{self.size}")

    def words(self, count: int) -> int:
        return -(-count * self.size // 8)

    def of(self, words: np.ndarray, count: int) -> np.ndarray:
        return words.view(self.dtype)[..., :count]

    def add(self, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
        np.add(x.view(self.dtype), y.view(self.dtype), out=out.view(self.dtype))

    def correction(self, dealer: Dealer, *rows: np.ndarray) -> np.ndarray:
        count = len(rows[0])
        words = dealer.others((len(rows), self.words(count)), self.add)
        for row, others in zip(rows, self.of(words, count), strict=True):
            np.subtract(row.astype(self.dtype), others, out=others)
        return words


def _deal_high_words(dealer: Dealer, mask: Wide, lanes: Lanes) -> Corrections:
    for chunk in chunks(len(mask.low)):
        sign = mask.low[chunk] >> 63
        yield lanes.correction(dealer, sign - mask.high[chunk], -sign)


def _high_words(party: MaskHolder, opened: np.ndarray, lanes: Lanes) -> np.ndarray:
    """A share of the high word of x - e - (the sum of the mask's shares), all read as unsigned."""
    high = np.empty(len(opened), lanes.dtype)
    for chunk in chunks(len(opened)):
        e, count = opened[chunk], chunk.stop - chunk.start
        own, top = lanes.of(party.dealt((2, lanes.words(count))), count)
        may_wrap, is_negative = loops.lifting(e)
        np.add(own, top * may_wrap, out=high[chunk])
        if party.is_first:
            high[chunk] -= is_negative
    return high


@recipe
def deal_widening(dealer: Dealer, count: int) -> Corrections:
    yield from _deal_high_words(dealer, dealer.wide_random(count), Lanes(64))


def widen(party: MaskHolder, x: np.ndarray) -> Wide:
    if not party.ask("widening", x.size):
        return Wide.of(x)
    low = party.random(x.size)
    [opened] = party.open(x.reshape(-1) - low)
    high = _high_words(party, opened, Lanes(64))
    if party.is_first:
        low += opened
        high += is_under(low, opened)
    return Wide(low.reshape(x.shape), high.reshape(x.shape))


@recipe
def deal_wide_triples(
    dealer: Dealer, left: Sequence[int], right: Sequence[int] | None, shift: int
) -> Corrections:
    lanes, shape = Lanes(shift), np.broadcast_shapes(left, left if right is None else right)
    require_size(shape)
    a = dealer.wide_random(left)
    b = a if right is None else dealer.wide_random(right)
    a, b = (Wide(flat(mask.low, shape), flat(mask.high, shape)) for mask in (a, b))
    for chunk in chunks(len(a.low)):
        count = chunk.stop - chunk.start
        low, carries = dealer.wide_others(count)
        words = dealer.others((TRIPLE_ROWS, lanes.words(count)), lanes.add)
        rows = lanes.of(words, count)
        rows[0] += a.high[chunk]
        rows[1] += b.high[chunk]
        rows[2] += carries
        loops.add_wide_triples(a.low[chunk], b.low[chunk], low, words, lanes.size)
        yield low
        yield words


def multiply_elements(party: MaskHolder, x: np.ndarray, y: np.ndarray, shift: int) -> np.ndarray:
    """The dealer also shares each mask's top bit times the other mask, so one opening is enough."""
    shape, lanes = tuple(result_shape("mul", x, y, {})), Lanes(shift)
    if not party.ask("wide_triples", x.shape, None if x is y else y.shape, shift):
        return party.round(Wide.of(np.zeros(shape, np.int64)))
    a = party.random(x.shape)
    if x is y:
        b, [e] = a, party.open(x - a)
        d = e
    else:
        b = party.random(y.shape)
        e, d = party.open(x - a, y - b)
    e, d, a, b = (flat(words, shape) for words in (e, d, a, b))
    for chunk in chunks(len(e)):
        count = chunk.stop - chunk.start
        dealt = party.dealt(count), party.dealt((TRIPLE_ROWS, lanes.words(count)))
        masked = e[chunk], d[chunk], a[chunk], b[chunk]
        loops.use_wide_triples(*masked, *dealt, lanes.size, shift, party.is_first)
    return party.round(Wide(e.reshape(shape), a.reshape(shape)))


class Masked(NamedTuple):
    """An operand as the sum of two numbers modulo 2^(64 + shift)."""

    difference: Wide  # which all parties know
    mask: Wide  # this party's share

    def at(self, view: View) -> "Masked":
        return Masked(*(Wide(*map(view.of, part)) for part in self))


def deal_masks(
    dealer: Dealer, shapes: Sequence[Sequence[int]], shift: int
) -> Generator[np.ndarray, None, list[Wide]]:
    """Deals what `open_wide` needs, and then returns the masks."""
    lanes, masks = Lanes(shift), [dealer.wide_random(shape) for shape in shapes]
    for place, (low, carries) in enumerate(masks):
        yield from _deal_high_words(dealer, Wide(low.ravel(), carries.ravel()), lanes)
        high = lanes.of(dealer.random(lanes.words(low.size), lanes.add), low.size)
        masks[place] = Wide(low, high.reshape(low.shape) + carries)
    return masks


def open_wide(party: MaskHolder, operands: Sequence[np.ndarray], shift: int) -> list[Masked]:
    """Opens the low words, and then the high words under masks of their own."""
    lanes, masks = Lanes(shift), [party.random(x.shape) for x in operands]
    lows = party.open(*map(np.subtract, operands, masks))
    highs, high_masks = [], []
    for low in lows:
        high = _high_words(party, low.reshape(-1), lanes).reshape(low.shape)
        mask = lanes.of(party.random(lanes.words(low.size)), low.size).reshape(low.shape)
        highs.append(np.subtract(high, mask, out=high))
        high_masks.append(mask)
    return list(map(Masked, map(Wide, lows, party.open(*highs)), map(Wide, masks, high_masks)))


@recipe
def deal_wide_product(
    dealer: Dealer,
    op: str,
    shapes: Sequence[Sequence[int]],
    options: dict[str, Any],
    shift: int,
    side: int | None = None,
    view: Sequence[Any] = (),
) -> Corrections:
    masks = yield from deal_masks(dealer, shapes, shift)
    if side is not None:
        require_size(view[1])
        masks.insert(side, Wide(*map(View(*view).of, dealer.weight_masks[view[0]])))
    a, b = masks[0], masks[-1]
    require_size(result_shape(op, a.low, b.low, options))
    low, high = (words.ravel() for words in wide_bilinear(op, a, b, shift, options))
    others = dealer.wide_others(len(low))
    yield low - others.low
    yield Lanes(shift).correction(dealer, high - others.high - is_under(low, others.low))


def multiply_matrices(
    party: MaskHolder,
    x: np.ndarray,
    y: np.ndarray,
    shift: int,
    op: str,
    options: dict[str, Any],
    known: Opened | None = None,
) -> np.ndarray:
    """Beaver's product of operands that are open, under masks, modulo 2^(64 + shift)."""
    shape, lanes = result_shape(op, x, y, options), Lanes(shift)
    operands = [(y, x)[known.side]] if known else [x] if x is y else [x, y]
    request = op, [each.shape for each in operands], options, shift, *(known[:2] if known else ())
    if not party.ask("wide_product", *request):
        return party.round(Wide.of(np.zeros(shape, np.int64)))
    masked = open_wide(party, operands, shift)
    if known:
        masked.insert(known.side, known.difference)
    (e, a), (d, b) = masked[0], masked[-1]
    if party.is_first and x.size < y.size:  # e d goes into one term, by way of the smaller operand
        a = a.plus(e)
    elif party.is_first:
        b = b.plus(d)
    total = wide_bilinear(op, e, b, shift, options).plus(wide_bilinear(op, a, d, shift, options))
    low, count = party.dealt(shape), total.low.size
    high = lanes.of(party.dealt(lanes.words(count)), count).reshape(shape)
    return party.round(total.plus(Wide(low, high)).up(64 - shift))

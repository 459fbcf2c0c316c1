"""Opens a weight under its mask once, and uses that opening until the weight changes.

A share can change on one rank alone, through NumPy or a view. So each rank hashes its own, and
before each product the ranks find out together whether all of theirs are as they were.

Only a whole weight is used so. The dealer would have to be told where a part of one lies.
"""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import crypten.communicator
import numpy as np
import torch
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from mpcpack.protocols.with_dealer import wide
from mpcpack.protocols.with_dealer.dealer import Corrections, Dealer, recipe
from mpcpack.protocols.with_dealer.party import MaskHolder
from mpcpack.protocols.with_dealer.products import Opened, View

# Below this, opening a weight again costs less than the round that would save it.
FEWEST_ELEMENTS = 256
_MOST_FORGOTTEN = 1024  # in one request


@recipe
def deal_keep(dealer: Dealer, number: int, count: int, extra_bits: int) -> Corrections:
    if extra_bits:
        [dealer.weight_masks[number]] = yield from wide.deal_masks(dealer, [[count]], extra_bits)
    else:
        dealer.weight_masks[number] = dealer.random(count)


@recipe
def deal_forget(dealer: Dealer, number: int) -> Corrections:
    del dealer.weight_masks[number]
    yield from ()


@dataclass
class _Opening:
    number: int
    difference: np.ndarray | wide.Masked  # the weight less its mask, which every party knows


@dataclass
class _Weight:
    """A stretch of a storage. It must not refer to the storage, which it would keep alive."""

    start: int
    end: int
    digest: int | None = None
    openings: dict[int, _Opening] = field(default_factory=dict)  # by the extra bits of their ring


def _stretch(share: torch.Tensor) -> tuple[int, int]:
    steps = zip(share.shape, share.stride(), strict=True)
    start = int(share.storage_offset())
    return start, start + 1 + sum((size - 1) * stride for size, stride in steps)


def _word(*facts: object) -> int:
    return xxh3_64_intdigest(repr(facts).encode()) - (1 << 63)


class Weights:
    def __init__(self) -> None:
        self.any_marked = False  # the same on every rank, as the marks themselves need not be
        self._marked: weakref.WeakKeyDictionary[torch.UntypedStorage, list[_Weight]] = (
            weakref.WeakKeyDictionary()
        )
        self._numbers = itertools.count(1)
        self._forgotten: list[int] = []

    def mark(self, share: torch.Tensor) -> None:
        if share.numel() >= FEWEST_ELEMENTS and self.find(share) is None:
            self.any_marked = True
            start, end = _stretch(share)
            if end - start <= share.numel():
                self._marked.setdefault(share.untyped_storage(), []).append(_Weight(start, end))

    def find(self, share: torch.Tensor) -> _Weight | None:
        if not (weights := self._marked.get(share.untyped_storage())) or not share.numel():
            return None
        start, end = _stretch(share)
        if end - start > share.numel():
            return None
        return next((each for each in weights if (each.start, each.end) == (start, end)), None)

    def opened(
        self, party: MaskHolder, operands: Sequence[torch.Tensor], shift: int
    ) -> Opened | None:
        """The opening of the larger operand that is a weight on every rank. Takes a round.

        It serves wide products with this shift, or narrow ones if that is zero.
        """
        party.unsent += [("forget", number) for number in self._forgotten[:_MOST_FORGOTTEN]]
        del self._forgotten[:_MOST_FORGOTTEN]

        found, extra_bits = list(map(self.find, operands)), shift and 8 * wide.Lanes(shift).size
        claims = np.array(list(map(_claims, operands, found, [extra_bits] * 2)), np.int64)
        parties = crypten.communicator.get().get_world_size()
        agreed = party.open(claims)[0] == claims * parties
        sides = [side for side, weight in enumerate(found) if weight and agreed[side, 0]]
        if not sides:
            return None
        side = max(sides, key=lambda side: operands[side].numel())
        share, weight = operands[side], found[side]
        assert weight is not None
        if not agreed[side, 1]:
            weight.openings.clear()
        if extra_bits not in weight.openings:
            weight.openings[extra_bits] = self._open(party, _flat(share, weight), extra_bits)
        opening = weight.openings[extra_bits]
        view, whole = View(opening.number, tuple(share.shape), share.stride()), opening.difference
        return Opened(side, view, whole.at(view) if isinstance(whole, tuple) else view.of(whole))

    def _open(self, party: MaskHolder, flat: np.ndarray, extra_bits: int) -> _Opening:
        request = "keep", (number := next(self._numbers)), len(flat), extra_bits
        if extra_bits:
            party.ask(*request)
            opening = _Opening(number, *wide.open_wide(party, [flat], extra_bits))
        else:
            party.unsent.append(request)
            mask = party.random(len(flat))
            opening = _Opening(number, *party.open(np.subtract(flat, mask, out=mask)))
        weakref.finalize(opening, self._forgotten.append, number)
        return opening


def _flat(share: torch.Tensor, weight: _Weight) -> np.ndarray:
    return share.as_strided((weight.end - weight.start,), (1,), weight.start).numpy()


def _claims(share: torch.Tensor, weight: _Weight | None, extra_bits: int) -> tuple[int, int]:
    """How the operand lies, and which opening of it is still good. Neither shows a share."""
    if weight is None:
        return 0, 0
    if weight.digest != (digest := xxh3_128_intdigest(_flat(share, weight).data)):
        weight.digest = digest
        weight.openings.clear()
    opening = weight.openings.get(extra_bits)
    return _word(tuple(share.shape), share.stride()), _word(opening and opening.number)

"""Opens a weight under its mask once, and uses that opening until the weight changes.

A share can change on one rank alone, through NumPy or a view. So each rank hashes its own, and
before each product the ranks find out together whether all of theirs are as they were.
"""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import crypten.communicator
import numpy as np
import torch
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from mpcpack.protocols.with_dealer.dealer import Corrections, Dealer, recipe
from mpcpack.protocols.with_dealer.party import Party
from mpcpack.protocols.with_dealer.products import Opened, View

# Below this, opening a weight again costs less than the round that would save it.
FEWEST_ELEMENTS = 256
_MOST_FORGOTTEN = 1024  # in one request


@recipe
def deal_keep(dealer: Dealer, number: int, count: int) -> Corrections:
    dealer.weight_masks[number] = dealer.random(count)
    yield from ()


@recipe
def deal_forget(dealer: Dealer, number: int) -> Corrections:
    del dealer.weight_masks[number]
    yield from ()


@dataclass
class _Opening:
    number: int
    digest: int
    difference: np.ndarray  # the weight less its mask, which every party knows


@dataclass
class _Weight:
    """A stretch of a storage. It must not refer to the storage, which it would keep alive."""

    start: int
    end: int
    opening: _Opening | None = None


def _stretch(share: torch.Tensor) -> tuple[int, int]:
    steps = zip(share.shape, share.stride(), strict=True)
    start = int(share.storage_offset())
    return start, start + 1 + sum((size - 1) * stride for size, stride in steps)


def _word(*facts: object) -> int:
    return xxh3_64_intdigest(repr(facts).encode()) - (1 << 63)


class Weights:
    def __init__(self) -> None:
        self._marked: weakref.WeakKeyDictionary[torch.UntypedStorage, list[_Weight]] = (
            weakref.WeakKeyDictionary()
        )
        self._numbers = itertools.count(1)
        self._party: Party | None = None
        self._forgotten: list[int] = []

    def mark(self, share: torch.Tensor) -> None:
        if share.numel() >= FEWEST_ELEMENTS and self.find(share) is None:
            start, end = _stretch(share)
            if end - start <= share.numel():
                self._marked.setdefault(share.untyped_storage(), []).append(_Weight(start, end))

    def find(self, share: torch.Tensor) -> _Weight | None:
        if not (weights := self._marked.get(share.untyped_storage())) or not share.numel():
            return None
        start, end = _stretch(share)
        return next((each for each in weights if each.start <= start and end <= each.end), None)

    def opened(self, party: Party, operands: Sequence[torch.Tensor]) -> Opened | None:
        """The opening of the larger operand that lies in a weight on every rank. Takes a round."""
        if party is not self._party:  # the masks were another dealer's
            for marked in itertools.chain(*self._marked.values()):
                marked.opening = None
            self._party, self._forgotten = party, []
        party.unsent += [("forget", number) for number in self._forgotten[:_MOST_FORGOTTEN]]
        del self._forgotten[:_MOST_FORGOTTEN]

        found = [self.find(share) for share in operands]
        claims = np.array(list(map(_claims, operands, found)), np.int64)
        parties = crypten.communicator.get().get_world_size()
        agreed = party.open(claims)[0] == claims * parties
        sides = [side for side, weight in enumerate(found) if weight and agreed[side, 0]]
        if not sides:
            return None
        side = max(sides, key=lambda side: operands[side].numel())
        share, weight = operands[side], found[side]
        assert weight is not None
        if weight.opening is None or not agreed[side, 1]:
            weight.opening = None
            weight.opening = self._open(party, _flat(share, weight))
        view = View(weight.opening.number, *_geometry(share, weight))
        return Opened(side, view, view.of(weight.opening.difference))

    def _open(self, party: Party, flat: np.ndarray) -> _Opening:
        number = next(self._numbers)
        party.unsent.append(("keep", number, len(flat)))
        mask = party.random(len(flat))
        [difference] = party.open(np.subtract(flat, mask, out=mask))
        opening = _Opening(number, xxh3_128_intdigest(flat.data), difference)
        weakref.finalize(opening, self._forgotten.append, number)
        return opening


def _flat(share: torch.Tensor, weight: _Weight) -> np.ndarray:
    return share.as_strided((weight.end - weight.start,), (1,), weight.start).numpy()


def _geometry(share: torch.Tensor, weight: _Weight) -> tuple[Sequence[int], Sequence[int], int]:
    return tuple(share.shape), share.stride(), int(share.storage_offset()) - weight.start


def _claims(share: torch.Tensor, weight: _Weight | None) -> tuple[int, int]:
    """Where the operand lies, and which opening of it is still good. Neither shows a share."""
    if weight is None:
        return 0, 0
    if weight.opening and weight.opening.digest != xxh3_128_intdigest(_flat(share, weight).data):
        weight.opening = None
    number = weight.opening and weight.opening.number
    return _word(weight.end - weight.start, _geometry(share, weight)), _word(number)

"""Notices the matrices that recur, so that each is encrypted once.

A share can change on one rank alone. So each party hashes its own, and before a product the two
find out whether both operands are as they were.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

from mpcpack.protocols.two_party.lattice import Kept
from mpcpack.protocols.two_party.link import Link

_LOPSIDED = 8  # as data is beside the weights of a regression
_PASSES = 2  # forward and backward, after which most operands of a training step are gone
_MOST_ELEMENTS = 1 << 25  # whose ciphertexts take about 1 GB


@dataclass(eq=False)
class _Operand:
    digest: int
    number: int  # of the product that first met it
    size: int
    uses: int = 0
    store: dict[Any, Any] = field(default_factory=dict)


class Recurring:
    def __init__(self, link: Link) -> None:
        self.marked: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.seen: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, _Operand]]
        self.seen = weakref.WeakKeyDictionary()
        self._link, self._products = link, 0
        self._kept: weakref.WeakSet[_Operand] = weakref.WeakSet()
        self._guesses: dict[Hashable, weakref.ref[_Operand]] = {}

    def find(self, x: torch.Tensor, y: torch.Tensor, op: str) -> Kept | None:
        """The operand that both parties expect to meet again. It takes a round."""
        sizes = [each.numel() * (each.dim() == 2) for each in (x, y)]
        if not (op.startswith("conv") or any(sizes)):
            return None
        self._products += 1
        side = int(op.startswith("conv") or sizes[1] >= sizes[0])
        share, other = (y, x) if side else (x, y)
        is_turned = share.dim() == 2 and share.stride(0) < share.stride(1)
        upright = share.t() if is_turned else share
        views = self.seen.setdefault(share.untyped_storage(), {})
        view = upright.storage_offset(), upright.shape, upright.stride()
        digest = xxh3_128_intdigest(np.ascontiguousarray(upright.numpy()).data)
        if view not in views or views[view].digest != digest:
            views[view] = _Operand(digest, self._products, share.numel())

        # A first use that keeps is dearer, so a shape whose last guess came to nothing must wait.
        guess = self._guesses.get(upright.shape)
        is_likely = (
            share.untyped_storage() in self.marked or other.numel() * _LOPSIDED <= share.numel()
        )
        is_wanted = views[view].uses >= _PASSES or (is_likely and not (guess and guess() is None))
        has_room = sum(each.size for each in self._kept) + share.numel() <= _MOST_ELEMENTS
        wish = views[view] in self._kept or (is_wanted and has_room)
        theirs = self._link.exchange(np.array([views[view].number, is_turned, wish], np.int64))
        if theirs[:2].tolist() != [views[view].number, is_turned]:
            views[view] = _Operand(digest, self._products, share.numel())
            return None
        operand = views[view]
        operand.uses += 1
        if not (wish and theirs[2]):
            return None
        self._kept.add(operand)
        self._guesses.setdefault(upright.shape, weakref.ref(operand))
        return Kept(side, operand.store, is_turned)

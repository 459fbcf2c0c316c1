"""Puts the protocols for two parties behind the five operations."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from mpcpack.compat.keystreams import Keys
from mpcpack.protocols.operations import Below, Operations, Options, Own, Share
from mpcpack.protocols.ring import bilinear, result_shape
from mpcpack.protocols.two_party import comparison, lattice, products, waves
from mpcpack.protocols.two_party.kept import Recurring
from mpcpack.protocols.two_party.lattice_layout import as_matrices
from mpcpack.protocols.two_party.link import Link, pack, unpack
from mpcpack.protocols.two_party.transfers import Transfers
from mpcpack.protocols.wide_ring import Wide, wide_bilinear

_WORDS_AT_ONCE = 1 << 16
_PRODUCT_BYTES, _BYTES_A_BIT = 585, 17  # by transfers: of two numbers, and more if it is wide
_FEW_BYTES = 1 << 20  # no more than the lattice's keys and its smallest product


class TwoParty(Operations):
    frugal = is_pair = True

    def __init__(self, keys: Keys) -> None:
        self.link = Link(keys)
        self.is_first = self.link.is_first
        self.transfers = Transfers(self.link)
        self._lattice = lattice.Lattice(self.link.private, self.link.exchange)
        self._recurring = Recurring(self.link)

    def widen(self, x: Share, bits: int = 64) -> Wide:
        # Rounding is unbiased only for random shares, which those of a public number are not.
        noise = self.link.common.draw(x.shape)
        return products.lift(self.transfers, x + noise if self.is_first else x - noise, bits)

    def truncate(self, x: Share, *shifts: int) -> list[Share]:
        lifted = self.widen(x, max(shifts))
        return [self.round(lifted.up(64 - shift)) for shift in shifts]

    def below(
        self, x: Share, bounds: Sequence[int] = (0,), *others: Share, times_x: bool = False
    ) -> Below:
        return comparison.below(self.transfers, x, bounds, (x, *others)[not times_x :])

    def series(self, name: str, x: Share, bits: int, result_bits: int, factor: float = 1) -> Share:
        return self.shift(*waves.series(self.transfers, name, x, bits, result_bits, factor))

    def times_bit(self, x: Share, bit: Share) -> Share:
        x, bit = np.broadcast_arrays(x, bit & 1)  # the lowest bits are shares by xor
        [product] = comparison.times_bits(self.transfers, bit.reshape(-1), [x.reshape(-1)], False)
        return product.reshape(x.shape)

    def from_xor(self, bits: np.ndarray) -> Share:
        """Additive shares of a row of bits that are shared by xor."""
        return comparison.times_bits(self.transfers, bits, ())[0]

    def bitwise_and(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """A row of shares by xor, from two arrays of such words."""
        words = np.stack(np.broadcast_arrays(x, y)).reshape(2, -1)
        for start in range(0, words.shape[1], _WORDS_AT_ONCE):
            some = words[:, start : start + _WORDS_AT_ONCE]
            bits = unpack(some.flatten(), (2, 64 * some.shape[1]))
            some[0] = pack(comparison.conjunction(self.transfers, bits[0], bits[1:]))
        return words[0]

    def keep(self, share: torch.Tensor) -> None:
        self._recurring.marked.add(share.untyped_storage())

    def is_kept(self, share: torch.Tensor) -> bool:
        storage = share.untyped_storage()
        return storage in self._recurring.marked or storage in self._recurring.seen

    def _multiply(
        self, x: Share, y: Share, shift: int, op: str, options: Options, wide: bool, own: Own
    ) -> Share:
        bits = max(shift, 0) * wide
        is_symmetric = x is y and not bits and op in ("mul", "gram")
        if _suits_the_lattice(op, x, y, options, bits, is_symmetric):
            kept = self._recurring.find(*own, op) if own else None
            result = self._by_lattice(op, x, y, options, bits, kept)
            return self.round(result.up(64 - bits)) if bits else self.shift(result.low, shift)
        if is_symmetric:
            gram = products.gram(self.transfers, x if op == "gram" else x[..., None, None])
            return self.shift(gram if op == "gram" else gram[..., 0, 0], shift)
        left, right, finish = _pairs(op, x, y, options)
        if bits:
            result = products.wide_dot(self.transfers, left, right, bits)
            return finish(self.round(result.up(64 - bits)))
        return self.shift(finish(products.narrow(self.transfers, left, right).sum(0)), shift)

    def _by_lattice(
        self, op: str, x: Share, y: Share, options: Options, bits: int, kept: lattice.Kept | None
    ) -> Wide:
        def lifted(side: int, share: Share) -> Wide:
            if kept is None or kept.side != side:
                return products.lift(self.transfers, share, bits)
            turn = np.transpose if kept.transposed else np.asarray
            if ("high", bits) not in kept.store:  # the ciphertexts are of these very words
                kept.store["high", bits] = turn(products.lift(self.transfers, share, bits).high)
            return Wide(share, turn(kept.store["high", bits]))

        a, b = lifted(0, x), lifted(1, y)
        crossed = Wide(*self._lattice.cross_terms(op, x, y, options, bits, a.high, b.high, kept))
        if not bits:
            return crossed.plus(Wide.of(bilinear(op, x, y, options)))
        return crossed.plus(wide_bilinear(op, a, b, bits, options))


def _suits_the_lattice(
    op: str, x: Share, y: Share, options: Options, bits: int, half: bool
) -> bool:
    """Whether it would send fewer bytes. Raises torch's error for shapes that do not fit."""
    outputs = math.prod(result_shape(op, x, y, options))
    if op == "mul" or bits > lattice.MOST_EXTRA_BITS:
        return False
    terms = y[:, :1].size if "transpose" in op else y[:1].size if "conv" in op else x.shape[-1]
    by_transfers = outputs * terms * (_PRODUCT_BYTES + _BYTES_A_BIT * bits) >> half
    return by_transfers > _FEW_BYTES and by_transfers > lattice.bytes_for(op, x, y, options, bits)


def _pairs(
    op: str, x: Share, y: Share, options: Options
) -> tuple[Share, Share, Callable[[Share], Share]]:
    """The factors of a product's terms, and what makes its result of their sum over axis 0."""
    if op == "mul":
        left, right = np.broadcast_arrays(x, y)
        return left[None], right[None], np.asarray
    left, right, finish = as_matrices(op, x[..., None], y[..., None], options)
    left, right = np.broadcast_arrays(left[:, :, :, None], right[:, None])
    return np.moveaxis(left, 2, 0), np.moveaxis(right, 2, 0), lambda sums: finish(sums)[..., 0]

"""Puts the protocols on oblivious transfer behind the five operations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpcpack.compat.keystreams import Keys
from mpcpack.protocols.operations import Below, Operations, Share
from mpcpack.protocols.ring import bilinear, result_shape
from mpcpack.protocols.two_party import comparison, products, waves
from mpcpack.protocols.two_party.link import Link, pack, unpack
from mpcpack.protocols.two_party.transfers import Transfers

_WORDS_AT_ONCE = 1 << 16


class TwoParty(Operations):
    frugal = is_pair = True

    def __init__(self, keys: Keys) -> None:
        link = Link(keys)
        self.is_first = link.is_first
        self.transfers = Transfers(link)

    def truncate(self, x: Share, *shifts: int) -> list[Share]:
        return products.truncate(self.transfers, x, shifts)

    def below(
        self, x: Share, bounds: Sequence[int] = (0,), *others: Share, times_x: bool = False
    ) -> Below:
        return comparison.below(self.transfers, x, bounds, (x, *others)[not times_x :])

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

    def series(self, name: str, x: Share, bits: int, result_bits: int, factor: float = 1) -> Share:
        return self.shift(*waves.series(self.transfers, name, x, bits, result_bits, factor))

    def multiply(
        self,
        x: Share,
        y: Share,
        shift: int = 0,
        op: str = "mul",
        options: dict[str, Any] | None = None,
        *,
        wide: bool = False,
    ) -> Share:
        options = options or {}
        shape = result_shape(op, x, y, options)
        wide = wide and shift > 0
        if x is y and not wide and op in ("mul", "gram"):
            rows = x[..., None, None] if op == "mul" else x
            crossed = products.cross_terms_with_itself(self.transfers, rows).reshape(shape)
            return self.shift(bilinear(op, x, y, options) + crossed, shift)
        left, right, finish = _pairs(op, x, y, options)
        if wide:
            return finish(products.wide_dot(self.transfers, left, right, shift))
        crossed = products.cross_terms(self.transfers, left, right)
        return self.shift(finish((left * right + crossed).sum(0)), shift)


def _pairs(op, x, y, options):
    if op == "mul":
        return *(each[None] for each in np.broadcast_arrays(x, y)), lambda z: z
    from mpcpack.protocols.two_party.lattice_layout import as_matrices

    left, right, finish = as_matrices(op, x[..., None], y[..., None], options)
    pairs = np.broadcast_arrays(left[:, :, :, None], right[:, None])
    return *(np.moveaxis(each, 2, 0) for each in pairs), lambda z: finish(z)[..., 0]

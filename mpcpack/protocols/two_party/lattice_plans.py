"""Where the entries of two matrices lie in polynomials, so that a product holds dot products.

The packing is that of Huang, Lu, Hong and Ding, "Cheetah" (USENIX Security 2022).
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mpcpack.protocols.two_party import lattice_cipher as cipher
from mpcpack.protocols.two_party.lattice_loops import DEGREE, RUN

MOST_HELD = 1024  # ciphertexts that one reply sums, which are in memory together
_TRANSFORM_BYTES = 10_000  # take as long to send, at a gigabit, as a whole transform to compute


def blocks_in(size: int, block: int) -> int:
    return -(-size // block)


class Plan(NamedTuple):
    """For encrypted [batch, m, k] @ [batch, k, n], in blocks of rows x depth @ depth x columns."""

    shape: tuple[int, int, int, int]
    bits: int
    rows: int
    depth: int
    columns: int
    by_rows: bool = False  # a ciphertext holds row after row, as one made for the transpose does

    @property
    def gap(self) -> int:
        """The clear polynomials are in this power of X."""
        return self.rows & -self.rows if self.rows % RUN == 0 and not self.by_rows else 1

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Of a clear block's entries, and of those of the product, column after column."""
        down, across = (self.depth, 1) if self.by_rows else (1, self.rows)
        starts = np.arange(self.columns)[:, None] * self.rows * self.depth
        product = starts + np.arange(self.rows) * down + (self.depth - 1) * across
        return (starts + np.arange(self.depth)[::-1] * across).ravel(), product.ravel()

    def limbs(self) -> range:
        """The clear numbers are cut at these bits, to keep the noise far below the flood."""
        terms = min(blocks_in(self.shape[2], self.depth), MOST_HELD) * self.depth * self.columns
        return range(0, self.bits, cipher.largest_factor_bits(self.bits, terms))

    def cost(self) -> tuple[int, int, int]:
        """The bytes of a party's ciphertexts, those of its replies, and its work as bytes."""
        m, k, n = map(blocks_in, self.shape[1:], (self.rows, self.depth, self.columns))
        m, limbs = m * self.shape[0], self.limbs()
        c0, c1 = map(sum, zip(*(cipher.reply_widths(self.bits - at) for at in limbs), strict=True))
        replies = m * n * blocks_in(k, MOST_HELD) * (c0 * self.rows * self.columns + c1 * DEGREE)
        work = m * k * n * len(limbs) * _TRANSFORM_BYTES // self.gap
        return m * k * cipher.CIPHERTEXT_BYTES, replies, work


def _blocks(size: int, most: int, multiple: int = 1) -> list[int]:
    """Lengths that cut `size` evenly, with a few of every magnitude."""
    limits = {*range(1, min(most, 64) + 1), *(most // part for part in range(1, 65))} - {0}
    even = {blocks_in(size, blocks_in(size, limit)) for limit in limits}
    return sorted({*even, *(blocks_in(each, multiple) * multiple for each in even)})


def fitted(shape: tuple[int, int, int, int], bits: int, rows: int, depth: int) -> Plan:
    columns = blocks_in(shape[3], blocks_in(shape[3], DEGREE // (rows * depth)))
    return Plan(shape, bits, rows, depth, columns)


@lru_cache(maxsize=1024)
def cheapest(shape: tuple[int, int, int, int], bits: int) -> Plan:
    def plans() -> Iterator[Plan]:
        for rows in _blocks(shape[1], DEGREE, RUN):
            for depth in _blocks(shape[2], DEGREE // rows):
                yield fitted(shape, bits, rows, depth)

    return min(plans(), key=lambda plan: sum(plan.cost()))

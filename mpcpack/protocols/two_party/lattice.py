"""The cross terms of large matrix products and convolutions, by lattice encryption.

Both parties do the same: each encrypts its share of one operand, multiplies the peer's ciphertexts
by its share of the other, and replies with a masked product. What is sent follows from the shapes.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mpcpack.compat.keystreams import Keystream
from mpcpack.protocols.two_party import lattice_cipher as cipher
from mpcpack.protocols.two_party import lattice_loops as loops
from mpcpack.protocols.two_party.lattice_layout import as_matrices
from mpcpack.protocols.two_party.lattice_loops import DEGREE
from mpcpack.protocols.two_party.lattice_plans import MOST_HELD, Plan, blocks_in, cheapest, fitted

MOST_EXTRA_BITS = 48  # a reply's coefficients then fill 128 bits
_IN_A_ROUND = 128  # ciphertexts or replies: 28 MB at most
_SUMS = 64  # replies that are computed together: 42 MB
_WINDOW_ENTRIES = 1 << 22  # of the images that are unfolded together
_USES = 16  # that a kept operand is expected to have


class Kept(NamedTuple):
    """An operand that is met again. Both parties must empty `store` when either's share changes."""

    side: int
    store: dict[Any, Any]
    transposed: bool = False


@lru_cache(maxsize=1024)
def _choice(batch: int, m: int, k: int, n: int, bits: int) -> tuple[Plan, int, int]:
    """The plan, the side to encrypt, and how many small products to do as one larger one."""
    folds = [f for f in (1, 2, 3, 4, 8, 16, 32, 64) if f == 1 or f * f * m * n <= DEGREE]
    choices = [
        (cheapest((blocks_in(batch, fold), fold * rows, k, fold * columns), bits), side, fold)
        for side, (rows, columns) in enumerate([(m, n), (n, m)])
        for fold in folds[:batch]
    ]
    return min(choices, key=lambda choice: sum(choice[0].cost()))


def bytes_for(
    op: str, x: np.ndarray, y: np.ndarray, options: dict[str, Any], extra_bits: int = 0
) -> int:
    """About what `cross_terms` sends in both directions, keys apart, when nothing is kept."""
    pieces = _images(op, x, y)
    left, right, _ = as_matrices(op, x[pieces[0], ..., None], y[..., None], options)
    shape = (*left.shape[:3], right.shape[2])
    each = sum(_choice(*shape, 64 + extra_bits)[0].cost()[:2]) if all(shape) else 0
    return 2 * each * len(pieces)


def _pieces(count: int, size: int) -> list[slice]:
    return [slice(at, min(at + max(size, 1), count)) for at in range(0, count, max(size, 1))]


def _images(op: str, x: np.ndarray, y: np.ndarray) -> list[slice]:
    """The parts of x to take at a time, since a convolution's windows repeat each pixel."""
    if op.startswith("conv") and x.ndim == y.ndim and x.size * y.size:
        return _pieces(len(x), _WINDOW_ENTRIES // (x[0].size * y[0, 0].size))
    return [slice(None)]


def _tiles(matrices: np.ndarray, height: int, width: int) -> np.ndarray:
    """[batch, row of tiles, column of tiles, a tile's entries column after column, word]."""
    batch, m, n, _ = matrices.shape
    padded = np.pad(matrices, [(0, 0), (0, -m % height), (0, -n % width), (0, 0)])
    tiles = padded.reshape(batch, -1, height, blocks_in(n, width), width, 2)
    return tiles.transpose(0, 1, 3, 4, 2, 5).reshape(*tiles.shape[:2], -1, height * width, 2)


def _stacked(matrices: np.ndarray, fold: int) -> np.ndarray:
    padded = np.pad(matrices, [(0, -len(matrices) % fold), (0, 0), (0, 0), (0, 0)])
    return padded.reshape(len(padded) // fold, -1, *matrices.shape[2:])


class Lattice:
    def __init__(self, stream: Keystream, exchange: Callable[..., np.ndarray]) -> None:
        """`stream` is private. `exchange` swaps an array for the peer's, in one round."""
        self._stream, self._exchange = stream, exchange
        self._made: tuple[cipher.SecretKey, cipher.PublicKey] | None = None

    def _keys(self) -> tuple[cipher.SecretKey, cipher.PublicKey]:
        """This party's and the peer's."""
        if self._made is None:
            own = cipher.SecretKey(self._stream)
            zero = self._exchange(own.encrypt(np.zeros((1, 2), np.uint64)), setup=True)
            self._made = own, cipher.PublicKey(zero, self._stream)
        return self._made

    def cross_terms(
        self,
        op: str,
        x: np.ndarray,
        y: np.ndarray,
        options: dict[str, Any],
        extra_bits: int = 0,
        x_high: np.ndarray | None = None,
        y_high: np.ndarray | None = None,
        kept: Kept | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fresh shares of bilinear(x0, y1) + bilinear(x1, y0): 64 bits, and `extra_bits` above."""
        if kept and op.startswith("conv"):  # each kind of convolution makes its own matrices
            store = kept.store.setdefault((op, options.get("groups", 1), kept.transposed), {})
            kept = Kept(1, store) if kept.side else None
        elif kept:
            turned = kept.transposed != (op == "gram" and kept.side == 1)
            kept = kept._replace(transposed=turned) if (x, y)[kept.side].ndim == 2 else None
        pieces = _images(op, x, y)
        x, y = (
            np.stack([low, np.zeros_like(low) if high is None else high], -1).view(np.uint64)
            for low, high in ((x, x_high), (y, y_high))
        )
        results = []
        for piece in pieces:
            left, right, finish = as_matrices(op, x[piece], y, options)
            results.append(finish(self._matmul(left, right, 64 + extra_bits, kept)))
        result = loops.shifted(np.concatenate(results), extra_bits - 64).view(np.int64)
        return result[..., 0].copy(), result[..., 1].copy()

    def _matmul(self, x: np.ndarray, y: np.ndarray, bits: int, kept: Kept | None) -> np.ndarray:
        """The cross terms as fractions."""
        (batch, m, k, _), n = x.shape, y.shape[2]
        if not batch * m * k * n:
            return np.zeros((batch, m, n, 2), np.uint64)
        operands, held = (x, y.swapaxes(1, 2)), None  # the product is symmetric in these
        plan, side, fold = _choice(batch, m, k, n, bits)
        if kept and (found := self._kept(kept, operands, plan)):
            (plan, held), side, fold = found, kept.side, 1
        hidden, clear = (_stacked(operands[each], fold) for each in (side, 1 - side))
        product = self._product(plan, hidden, clear, held)
        blocks = product.reshape(len(product), fold, -1, fold, operands[1 - side].shape[1], 2)
        product = np.einsum("bfifjw->bfijw", blocks).reshape(-1, blocks.shape[2], *blocks.shape[4:])
        return product[:batch].swapaxes(1, 2) if side else product[:batch]

    def _kept(
        self, kept: Kept, operands: tuple[np.ndarray, np.ndarray], other: Plan
    ) -> tuple[Plan, np.ndarray] | None:
        """A plan for the peer's ciphertexts of the operand, and those, unless `other` is better."""
        hidden, bits = operands[kept.side], other.bits
        shape = (*hidden.shape[:3], operands[1 - kept.side].shape[1])
        way = kept.transposed != bool(kept.side)
        if (self, bits) not in kept.store:  # ciphertexts are good only under these keys
            plan = cheapest(shape, bits)
            ciphertexts, *rest = plan.cost()
            if ciphertexts // _USES + sum(rest) > sum(other.cost()):
                return None
            held = self._swapped(_tiles(hidden, plan.rows, plan.depth), bits)
            kept.store[self, bits] = way, plan.rows, plan.depth, held
            return plan, held
        first_way, rows, depth, held = kept.store[self, bits]
        plan = fitted(shape, bits, rows, depth)
        if way != first_way:
            plan, held = plan._replace(rows=depth, depth=rows, by_rows=True), held.swapaxes(1, 2)
        return (plan, held) if sum(plan.cost()[1:]) <= sum(other.cost()) else None

    def _swapped(self, tiles: np.ndarray, bits: int) -> np.ndarray:
        """Sends ciphertexts of these tiles, and gives the peer's."""
        flat, (key, _) = tiles.reshape(-1, *tiles.shape[-2:]), self._keys()
        held = np.empty((len(flat), cipher.CIPHERTEXT_BYTES), np.uint8)
        for piece in _pieces(len(flat), _IN_A_ROUND):
            own = np.stack([key.encrypt(loops.shifted(t, 128 - bits)) for t in flat[piece]])
            held[piece] = self._exchange(own)
        return held.reshape(*tiles.shape[:-2], -1)

    def _product(
        self, plan: Plan, hidden: np.ndarray, clear: np.ndarray, held: np.ndarray | None
    ) -> np.ndarray:
        batch, m, k, n = plan.shape
        down, deep, across = map(blocks_in, (m, k, n), (plan.rows, plan.depth, plan.columns))
        factors = _tiles(clear.swapaxes(1, 2), plan.depth, plan.columns)
        tiles = _tiles(hidden, plan.rows, plan.depth) if held is None else held
        result = np.zeros((batch * down, across, plan.rows * plan.columns, 2), np.uint64)
        width = min(across, max(_SUMS // len(plan.limbs()), 1))
        for rows, terms in itertools.product(
            _pieces(batch * down, _IN_A_ROUND // deep), _pieces(deep, MOST_HELD)
        ):
            numbers = np.arange(rows.start, rows.stop)
            theirs = tiles[numbers // down, numbers % down, terms]
            theirs = self._swapped(theirs, plan.bits) if held is None else theirs
            tasks = [
                (ciphertexts, factors[row // down, terms, columns], result[row, columns])
                for row, ciphertexts in zip(numbers, theirs, strict=True)
                for columns in _pieces(across, width)
            ]
            for piece in _pieces(len(tasks), _IN_A_ROUND // width):
                self._add_shares(plan, tasks[piece])
        blocks = result.reshape(batch, down, across, plan.columns, plan.rows, 2)
        return blocks.transpose(0, 1, 4, 2, 3, 5).reshape(batch, down * plan.rows, -1, 2)[:, :m, :n]

    def _add_shares(self, plan: Plan, tasks: Sequence[tuple[np.ndarray, ...]]) -> None:
        """One round of replies. A task has ciphertexts, their factors, and where the shares go."""
        places, (own, peers) = plan.places()[1], self._keys()
        replies: list[np.ndarray] = []
        targets: list[tuple[int, np.ndarray]] = []
        for ciphertexts, factors, shares in tasks:
            targets += itertools.product(plan.limbs(), shares)
            sums = _sums(plan, ciphertexts, factors)
            for product, (shift, share) in zip(sums, targets[len(replies) :], strict=True):
                reply, mask = peers.reply(product, places, plan.bits, shift)
                share[:] = loops.added(share, mask)
                replies.append(reply)
        received = self._exchange(np.concatenate(replies))
        replies = np.split(received, np.cumsum([len(reply) for reply in replies[:-1]], dtype=int))
        for reply, (shift, share) in zip(replies, targets, strict=True):
            share[:] = loops.added(share, own.decrypt(reply, places, plan.bits - shift))


def _sums(plan: Plan, ciphertexts: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """For each limb and column of tiles, the sum of each ciphertext times its tile."""
    limbs, places = plan.limbs(), plan.places()[0] // plan.gap
    count = len(limbs) * factors.shape[1]
    sums = np.zeros((count, 2, *cipher.SHAPE), np.int64)
    for terms in _pieces(len(factors), min(loops.MOST_TERMS, _SUMS * plan.gap // count)):
        digits = np.hstack([loops.shifted(factors[terms], -at)[..., 0] for at in limbs])
        digits &= np.uint64(2**limbs.step - 1)
        clear = np.zeros((*digits.shape[:2], len(loops.PRIMES), DEGREE // plan.gap), np.int64)
        clear[..., places] = digits[:, :, None] % loops.MODULI.view(np.uint64)
        loops.add_products(sums, cipher.expanded(ciphertexts[terms]), loops.transform(clear))
    return sums

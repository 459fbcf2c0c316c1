"""The inner loops in NumPy. `_loops.c` gives the same bits faster, and replaces them.

Arrays hold 64-bit words, and results go into the last ones. A block is two words.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from mpcpack.protocols.ring import c_module, shifted
from mpcpack.protocols.wide_ring import Wide

Words: TypeAlias = np.ndarray
Blocks: TypeAlias = tuple[Words, Words] | Words  # of transfers that a party offers, and chooses in
Encrypt: TypeAlias = Callable[[Any, Any], int]  # AES of each block, into a longer buffer

ONE = np.uint64(1)
DEPTH, TABLE, WEIGHT = 9, 1 << 16, 10
TREES = 16  # that grow side by side
CHUNK = TREES << DEPTH  # the transfers that are hashed under one tweak
PLANES = 7


def hashed(encrypt: Encrypt, blocks: Words) -> Words:
    """AES(x) xor x, which hides x xor Delta from whoever knows x."""
    encrypted = np.empty(blocks.size + 2, np.uint64)
    encrypt(np.ascontiguousarray(blocks).reshape(-1).view(np.uint8), encrypted.view(np.uint8))
    return encrypted[:-2].reshape(blocks.shape) ^ blocks


def hash_blocks(encrypt: Encrypt, delta: Words, offered: Words, chosen: Words, pads: Words) -> None:
    for plane, each in enumerate([offered, offered ^ delta, chosen]):
        pads[2 * plane : 2 * plane + 2] = hashed(encrypt, each).T
    pads[6] = chosen[:, 0] & ONE


def _children(encrypt: Encrypt, nodes: Words) -> tuple[Words, Words]:
    """All left children and then all right ones, and the sum of the left."""
    # The mixing keeps the hash safe although it is itself added to Delta.
    left = hashed(encrypt, np.stack([nodes[..., 1], nodes[..., 0] ^ nodes[..., 1]], axis=-1))
    return np.concatenate([left, left ^ nodes]), np.bitwise_xor.reduce(left)


def grow_trees(encrypt: Encrypt, delta: Words, sums: Words, leaves: Words) -> None:
    """Each level of a tree adds up to Delta. From the first left child, fills in the left sums."""
    nodes = np.stack([sums[0], sums[0] ^ delta])
    for level in range(1, DEPTH):
        nodes, sums[level] = _children(encrypt, nodes)
    nodes[..., 0] &= ~ONE
    leaves[:] = nodes.reshape(-1, 2)


def regrow_trees(encrypt: Encrypt, holes: Words, sums: Words, leaves: Words) -> None:
    """The same leaves from the sums beside a path, but with Delta added to that at its end."""
    nodes, trees, ends = np.stack([sums[0], sums[0]]), np.arange(TREES), holes.astype(np.intp)
    for level in range(1, DEPTH):
        nodes, left_sum = _children(encrypt, nodes)
        for side in (0, 1 << level):
            nodes[ends % (1 << level) + side, trees] ^= left_sum ^ sums[level]
    nodes[..., 0] &= ~ONE
    nodes[ends, trees, 0] |= ONE
    leaves[:] = nodes.reshape(-1, 2)


def encode(table: Words, columns: np.ndarray, blocks: Words) -> None:
    for rows in columns.T:
        blocks ^= table.take(rows, axis=0)


def total(numbers: Wide) -> Wide:
    """The sum over the first axis."""
    lower, upper = (numbers.low & 0xFFFFFFFF).sum(0), shifted(numbers.low, 32).sum(0)
    return Wide(numbers.low.sum(0), numbers.high.sum(0) + ((lower >> 32) + upper >> 32))


def _negated(numbers: Wide) -> Wide:
    return Wide(-numbers.low, ~numbers.high + (numbers.low == 0))


def widths(terms: np.ndarray, bits: int) -> np.ndarray:
    """For each term the bits that it sends: of its choice, its low word and its high word."""
    low = min(bits, 64) - terms[:, 3]
    return np.stack([np.ones_like(low), low, np.full_like(low, max(bits - 64, 0))], axis=1)


def _fields(terms: np.ndarray, bits: int) -> tuple[np.ndarray, Words, Words, Words]:
    """Each field's word and first bit in a message, its place in its number, and its mask."""
    sizes = widths(terms, bits).reshape(-1, 1).astype(np.uint64)
    words, offsets = np.divmod(sizes.cumsum(axis=0) - sizes, np.uint64(64))
    places = (terms[:, 3:] * [0, 1, 0]).reshape(-1, 1).astype(np.uint64)
    return words[:, 0].astype(np.intp), offsets, places, (ONE << sizes) - ONE


def _write(terms: Words, bits: int, flags: Words, numbers: Wide, message: Words) -> None:
    words, offsets, places, masks = _fields(terms, bits)
    fields = np.stack([flags, *numbers], axis=1).reshape(len(words), -1).view(np.uint64)
    fields, firsts = fields >> places & masks, np.unique(words, return_index=True)[1]
    padded = np.zeros((len(firsts) + 1, message.shape[1]), np.uint64)
    padded[:-1] = np.bitwise_or.reduceat(fields << offsets, firsts)
    padded[1:] |= np.bitwise_or.reduceat(fields >> np.uint64(64) - offsets, firsts)
    message[:] = padded[: len(message)]


def _read(terms: Words, bits: int, message: Words) -> Words:
    words, offsets, places, masks = _fields(terms, bits)
    first, second = (message.take(rows, axis=0, mode="clip") for rows in (words, words + 1))
    fields = (first >> offsets | second << np.uint64(64) - offsets) & masks
    return (fields << places).view(np.int64).reshape(len(terms), 3, -1).swapaxes(0, 1)


def _chosen(terms: Words, choices: Words) -> Words:
    return choices[terms[:, 0]] >> terms[:, 1:2] & 1


def offer(terms: Words, bits: int, pads: Words, choices: Words, values: Words, *out: Words) -> None:
    """Makes the message, the notes for `collect`, and what it can of the shares without it."""
    (sent, kept, sums), pads, shifts = out, pads.view(np.int64), terms[:, 3:]
    value = Wide(values[terms[:, 2]] << shifts, values[terms[:, 2]] >> 64 - shifts)
    zero, one, own = (Wide(pads[plane] & -1 << shifts, pads[plane + 1]) for plane in (0, 2, 4))
    flips = _chosen(terms, choices) ^ pads[6]
    _write(terms, bits, flips, value.plus(zero).plus(_negated(one)), sent)
    _write(terms, bits, flips, zero.plus(one), kept)
    sums[:] = *total(Wide(*np.where(flips, _negated(own), own))), *_negated(total(zero))


def collect(terms: Words, bits: int, choices: Words, got: Words, kept: Words, sums: Words) -> None:
    """Completes the shares with the peer's message."""
    for start in range(0, sums.shape[1], step := 8 * CHUNK // len(terms)):
        some = slice(start, start + step)
        theirs, own = (_read(terms, bits, message[:, some]) for message in (got, kept))
        parts = theirs[1:] * _chosen(terms, choices[:, some]), own[1:] * theirs[0]
        for share, part in zip(np.split(sums[:, some], 2), parts, strict=True):
            share[:] = Wide(*share).plus(total(Wide(*part)))


IN_NUMPY = {
    loop.__name__: loop for loop in (hash_blocks, grow_trees, regrow_trees, encode, offer, collect)
}
if _compiled := c_module(f"{__package__}._loops"):
    globals().update({name: getattr(_compiled, name) for name in IN_NUMPY})

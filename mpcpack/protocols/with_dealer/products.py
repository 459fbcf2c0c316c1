"""Products and truncation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mpcpack.protocols.operations import LIMIT
from mpcpack.protocols.ring import bilinear, result_shape, shifted
from mpcpack.protocols.with_dealer.dealer import Corrections, Dealer, chunks, recipe, require_size
from mpcpack.protocols.with_dealer.party import MaskHolder


def _deal_shifts(dealer: Dealer, mask: np.ndarray, shifts: Sequence[int]) -> Corrections:
    for chunk in chunks(len(mask)):
        yield dealer.correction(np.stack([shifted(mask[chunk], each) for each in (63, *shifts)]))


@recipe
def deal_truncation(dealer: Dealer, count: int, shifts: Sequence[int]) -> Corrections:
    yield from _deal_shifts(dealer, dealer.random(count), shifts)


def truncations(party: MaskHolder, x: np.ndarray, *shifts: int) -> list[np.ndarray]:
    if not party.ask("truncation", x.size, shifts):
        return [np.zeros_like(x) for _ in shifts]
    return _open_and_shift(party, x, shifts)


def _open_and_shift(party: MaskHolder, x: np.ndarray, shifts: Sequence[int]) -> list[np.ndarray]:
    """With x + LIMIT under 2^63, adding the mask wrapped just if it cleared the mask's top bit."""
    masked = party.random(x.shape)
    masked += x
    opened = party.open(masked)[0].reshape(-1)
    results = [np.empty_like(opened) for _ in shifts[1:]] + [opened]
    for chunk in chunks(len(opened)):
        lifted = opened[chunk] + LIMIT
        top, *parts = party.dealt((1 + len(shifts), len(lifted)))
        wrapped = top & ~(lifted >> 63)
        for shift, part, result in zip(shifts, parts, results, strict=True):
            share = np.subtract(wrapped << (64 - shift), part, result[chunk])
            if party.is_first:
                share += shifted(lifted, shift) - (LIMIT >> shift)
    return [result.reshape(x.shape) for result in results]


class View(NamedTuple):
    """How an operand's axes run through a weight."""

    weight: int
    size: Sequence[int]
    stride: Sequence[int]

    def of(self, flat: np.ndarray) -> np.ndarray:
        return torch.from_numpy(flat).as_strided(*self[1:]).numpy()


class Opened(NamedTuple):
    """An operand whose difference from its mask all parties already know."""

    side: int  # 0 for the left operand
    view: View
    difference: Any  # an array, or for a wide product a `Masked`


@recipe
def deal_product(
    dealer: Dealer,
    op: str,
    left: Sequence[int],
    right: Sequence[int] | None,
    options: dict[str, Any],
    shift: int,
    side: int | None = None,
    view: Sequence[Any] = (),
) -> Corrections:
    def mask(place: int, shape: Sequence[int]) -> np.ndarray:
        if place != side:
            return dealer.random(shape)
        require_size(view[1])
        return View(*view).of(dealer.weight_masks[view[0]])

    a = mask(0, left)
    b = a if right is None else mask(1, right)
    require_size(result_shape(op, a, b, options))
    both = bilinear(op, a, b, options).reshape(-1)
    del a, b
    if shift:
        # The parties hold shares of a random t in place of a b, so they open x y under t - a b.
        for chunk in chunks(len(both)):
            np.subtract(dealer.random(chunk.stop - chunk.start), both[chunk], out=both[chunk])
        yield from _deal_shifts(dealer, both, [shift])
    else:
        yield dealer.correction(both)


def multiply(
    party: MaskHolder,
    x: np.ndarray,
    y: np.ndarray,
    shift: int = 0,
    op: str = "mul",
    options: dict[str, Any] | None = None,
    known: Opened | None = None,
) -> np.ndarray:
    """x y / 2^shift. With x = e + a and y = d + b, x y = e y + a d + a b."""
    options = options or {}
    if shift < 0:
        return multiply(party, x, y, 0, op, options, known) << -shift
    shape, is_square = result_shape(op, x, y, options), x is y and known is None
    request = op, x.shape, None if is_square else y.shape, options, shift
    if not party.ask("product", *request, *(known[:2] if known else ())):
        return np.zeros(shape, np.int64)
    if known is not None and known.side == 0:  # x y = x d + e b + a b needs no share of a
        b = party.random(y.shape)
        terms = (x, party.open(y - b)[0]), (known.difference, b)
    else:
        a = party.random(x.shape)
        if known is not None:
            [e], d = party.open(x - a), known.difference
        elif is_square:
            [e] = [d] = party.open(x - a)
        else:
            b = party.random(y.shape)
            e, d = party.open(x - a, np.subtract(y, b, out=b))
        terms = (e, y), (a, d)
    result = np.ascontiguousarray(bilinear(op, *terms[0], options))
    result += bilinear(op, *terms[1], options)
    del terms
    if shift:
        return _open_and_shift(party, result, [shift])[0]
    return np.add(result, party.dealt(shape), out=result)

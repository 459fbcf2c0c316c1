"""Arithmetic modulo 2^128 that a party does alone, on pairs of int64 words."""

import math
from typing import Any, NamedTuple

import numpy as np

from mpcpack.protocols.ring import bilinear, c_module, shifted

_FEWEST_TERMS = 256  # in each product of a batch, to repay a call of its own
_HALF = (1 << 32) - 1


class Wide(NamedTuple):
    """The numbers low + 2^64 high, with `low` read as unsigned.

    `high` may have a narrower type, where its upper bits do not matter.
    """

    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def of(signed: np.ndarray) -> "Wide":
        return Wide(signed, signed >> 63)

    def plus(self, other: "Wide") -> "Wide":
        low = self.low + other.low
        return Wide(low, self.high + other.high + is_under(low, other.low))

    def up(self, places: int) -> "Wide":
        """Times 2^places."""
        if places >= 64:
            return Wide(np.zeros_like(self.low), self.low << places - 64)
        return Wide(self.low << places, self.word(64 - places)) if places else self

    def word(self, place: int) -> np.ndarray:
        """The 64 bits from this place up."""
        if not place:
            return self.low
        if place >= 64:
            return np.right_shift(self.high, place - 64, dtype=np.int64)
        word = np.left_shift(self.high, 64 - place, dtype=np.int64)
        return np.bitwise_or(word, shifted(self.low, place), out=word)


def is_under(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """As unsigned numbers. A sum has wrapped just if it is under an addend."""
    return x.view(np.uint64) < y.view(np.uint64)


def multiply_wide(*words: np.ndarray) -> None:
    """Low and high words of x, of y and of their product, which it fills in. y may be just one."""
    x_low, x_high, y_low, y_high, low, high = words
    x0, x1, y0, y1 = x_low & _HALF, shifted(x_low, 32), y_low & _HALF, shifted(y_low, 32)
    middle = x1 * y0 + shifted(x0 * y0, 32)
    carried = shifted(middle, 32) + shifted(x0 * y1 + (middle & _HALF), 32)
    high[...] = x1 * y1 + carried + x_low * y_high + x_high * y_low
    low[...] = x_low * y_low


IN_NUMPY = multiply_wide
if _native := c_module("mpcpack.compat.fast._native"):
    multiply_wide = _native.multiply_wide


def times(x: Wide, y: Wide) -> Wide:
    shape = x.low.shape if y.low.shape == (1,) else np.broadcast_shapes(x.low.shape, y.low.shape)
    words = [flat(word, shape) for word in x]
    words += y if y.low.size == 1 else [flat(word, shape) for word in y]
    product = Wide(np.empty(shape, np.int64), np.empty(shape, np.int64))
    multiply_wide(*words, product.low.reshape(-1), product.high.reshape(-1))
    return product


def flat(words: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Broadcast to the shape, as one run of memory."""
    return words.ravel() if words.shape == shape else np.broadcast_to(words, shape).flatten()


def _sum_bits(op: str, x: np.ndarray, y: np.ndarray) -> int:
    """How many bits the sums in this product add."""
    if op.startswith("conv"):
        return (y.size // max(y.shape["transpose" in op], 1)).bit_length()
    return x.shape[-1].bit_length()


def times_digits(
    op: str, x: Wide, digits: np.ndarray, digit_bits: int, shift: int, options: dict[str, Any]
) -> Wide:
    """A matmul or convolution modulo 2^(64 + shift), with digits no larger than 2^digit_bits.

    Each low limb of x is so short that its sums fit a word. For the rest, modulo 2^64 is enough.
    """
    width = 63 - digit_bits - _sum_bits(op, x.low, digits)
    places = range(0, shift, width)
    top = width * len(places)
    total = Wide.of(bilinear(op, x.word(top), digits, options)).up(top)
    for place in places:
        limb = x.word(place) & (1 << width) - 1
        total = total.plus(Wide.of(bilinear(op, limb, digits, options)).up(place))
    return total


def _matmul_in_c(x: Wide, y: Wide, shift: int) -> Wide | None:
    left, right = x.low.shape, y.low.shape
    if len(right) == 1:
        y = Wide(*(each[:, None] for each in y))
    if len(right) <= 2:
        x = Wide(*(each.reshape(math.prod(left[:-1]), left[-1]) for each in x))
    elif len(left) == 1 or left[-2] * right[-2] * right[-1] < _FEWEST_TERMS:
        return None
    batch = np.broadcast_shapes(x.low.shape[:-2], right[:-2])
    total = np.zeros((2, *batch, x.low.shape[-2], y.low.shape[-1]), np.int64)
    words = [np.broadcast_to(each, batch + each.shape[-2:]) if batch else each for each in (*x, *y)]
    for index in np.ndindex(batch):
        if not _native.add_wide_matmul(*(each[index] for each in (*words, *total)), shift):
            return None
    return Wide(*(total if batch else total.reshape(2, *(left[:-1] + right[1:] or (1,)))))


def wide_bilinear(op: str, x: Wide, y: Wide, shift: int, options: dict[str, Any]) -> Wide:
    """`ring.bilinear` modulo 2^(64 + shift). The bits above those mean nothing."""
    if op == "mul":
        return times(x, y)
    if _native is not None and op in ("matmul", "gram"):
        right = y if op == "matmul" else Wide(*(each.swapaxes(-1, -2) for each in y))
        if (total := _matmul_in_c(x, right, shift)) is not None:
            return total
    width = (63 - _sum_bits(op, x.low, y.low)) // 2
    places = range(0, shift, width)
    top = width * len(places)
    total = Wide.of(bilinear(op, x.low, y.word(top), options)).up(top)
    for place in places:
        digits = y.word(place) & (1 << width) - 1
        total = total.plus(times_digits(op, x, digits, width, shift - place, options).up(place))
    return total

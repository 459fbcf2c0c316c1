"""A circuit's steps on one party's additive shares.

Nothing is truncated, so results are exact for any number of parties. Only products and comparisons
send anything, and their messages depend on the graph alone.
"""

from collections.abc import Sequence

import numpy as np
import torch

from mpcpack import protocols
from mpcpack.circuits.graph import Evaluator, Instruction, Table
from mpcpack.protocols import Share

# Bounds a look-up's memory: the elements of one-hot vectors that are held at a time.
_ONE_HOT_ELEMENTS = 2**21
_DIGIT_BITS = 2  # three comparisons find a digit, in the rounds of one


class ShareEvaluator(Evaluator):
    def __init__(self) -> None:
        self._operations = protocols.current()
        self._one = int(self._operations.is_first)  # this party's share of 1

    def as_secret(self, constant: np.ndarray) -> Share:
        return constant * self._one

    def product(self, op: str, left: Share, right: Share) -> Share:
        return self._operations.multiply(left.copy(), right.copy(), 0, op)

    def maximum(self, left: Share, right: Share, sources: Sequence[Instruction]) -> Share:
        return left - self._operations.below((left - right).copy(), times_x=True).products[0][0]

    def lookup(self, value: np.ndarray, table: Table) -> np.ndarray:
        """Reads the table as a square: one-hot(high digits) @ square @ one-hot(low digits).

        Every entry takes part in every look-up, and the traffic grows with the root of their count.
        """
        rows, length = table.entries.shape
        width = max((length - 1).bit_length(), 2)
        low_bits = width // 2
        padded = np.pad(table.entries, [(0, 0), (0, 2**width - length)])
        squares = torch.from_numpy(padded.reshape(rows, -1, 2**low_bits))

        # Each row of the table serves equally many elements; line them up behind it.
        order = np.argsort(np.broadcast_to(table.row_of, value.shape), axis=None, kind="stable")
        order = order.reshape(rows, -1)
        indices = value.reshape(-1) - table.first * self._one
        results = np.empty_like(indices)
        stride = max(_ONE_HOT_ELEMENTS // (rows * squares.shape[1]), 1)
        for start in range(0, order.shape[1], stride):
            elements = order[:, start : start + stride]
            high, rest = self._one_hot(indices[elements], width, low_bits)
            low, _ = self._one_hot(rest, low_bits, 0)
            line = (torch.from_numpy(high) @ squares).numpy()
            results[elements] = self.product("mul", line, low).sum(axis=-1)
        return results.reshape(value.shape)

    def _one_hot(self, value: Share, top: int, bottom: int) -> tuple[Share, Share]:
        """Of a value under 2^top: the one-hot code of its bits from `bottom` up, and the rest."""
        if top - bottom > _DIGIT_BITS:
            middle = bottom + (top - bottom) // 2
            high, value = self._one_hot(value, top, middle)
            low, value = self._one_hot(value, middle, bottom)
            outer = self.product("mul", high[..., :, None], low[..., None, :])
            return outer.reshape(*value.shape, -1), value
        bounds = [digit << bottom for digit in range(1, 2 ** (top - bottom))]
        under = np.moveaxis(self._operations.below(value.copy(), bounds).bits, 0, -1)
        digit = len(bounds) * self._one - under.sum(axis=-1)
        return np.diff(under, prepend=0, append=self._one), value - (digit << bottom)

"""A circuit's steps on one party's additive shares.

Nothing here divides or truncates, so results are exact for any number of parties. The only values
opened are masked ones, inside the engine's products and conversions, and the messages depend on
the graph alone.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from crypten import communicator
from crypten.mpc import MPCTensor, ptype
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor, beaver, converters

from mpcpack.circuits.graph import Evaluator, Graph, Instruction, Table, evaluate
from mpcpack.secret.comparisons import when_negative

# Bounds a look-up's memory: the elements of one-hot vectors that are held at a time.
_ONE_HOT_ELEMENTS = 2**21


def _shared(share: np.ndarray) -> Any:
    return ArithmeticSharedTensor.from_shares(torch.from_numpy(share.copy()), precision=0)


class ShareEvaluator(Evaluator):
    def __init__(self) -> None:
        self._one = int(communicator.get().get_rank() == 0)  # this party's share of 1

    def as_secret(self, constant: np.ndarray, batch: int) -> np.ndarray:
        return super().as_secret(constant * self._one, batch)

    def product(self, op: str, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return getattr(_shared(left), op)(_shared(right)).share.numpy()

    def maximum(
        self, left: np.ndarray, right: np.ndarray, operand: Instruction | None
    ) -> np.ndarray:
        gap = MPCTensor.from_shares(torch.from_numpy(np.array(left - right)), precision=0)
        return left - when_negative(gap)[1].share.numpy()

    def lookup(self, value: np.ndarray, table: Table) -> np.ndarray:
        """Reads the table as a square: one-hot(high bits) @ square @ one-hot(low bits).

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
            bits = self._bits(indices[elements], range(width))
            low, high = self._one_hot_halves(bits, low_bits)
            line = (torch.from_numpy(high) @ squares).numpy()
            results[elements] = self.product("mul", line, low).sum(axis=-1)
        return results.reshape(value.shape)

    def _bits(self, value: np.ndarray, positions: Sequence[int]) -> np.ndarray:
        """Additive shares of the chosen bits of a value, along a new last axis."""
        binary = converters.convert(_shared(value), ptype.binary).share
        bits = (binary[..., None] >> torch.tensor(list(positions))) & 1
        shared = BinarySharedTensor.from_shares(bits, precision=0)
        return beaver.B2A_single_bit(shared).share.numpy()

    def _one_hot_halves(self, bits: np.ndarray, split: int) -> tuple[np.ndarray, np.ndarray]:
        return self._one_hot(bits[..., :split]), self._one_hot(bits[..., split:])

    def _one_hot(self, bits: np.ndarray) -> np.ndarray:
        """From shares of a number's bits, lowest first, shares of the vector that is 1 there."""
        if bits.shape[-1] == 1:
            return np.concatenate([self._one - bits, bits], axis=-1)
        low, high = self._one_hot_halves(bits, bits.shape[-1] // 2)
        outer = self.product("mul", high[..., :, None], low[..., None, :])
        return outer.reshape(*bits.shape[:-1], -1)


def run_on_shares(graph: Graph, shares: Sequence[np.ndarray]) -> list[np.ndarray]:
    return evaluate(graph, shares, ShareEvaluator())

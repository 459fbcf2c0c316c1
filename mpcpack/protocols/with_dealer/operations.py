"""Puts the protocols that use a dealer behind the five operations."""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from mpcpack._scopes import holding
from mpcpack.protocols.operations import Options, Own, Result, Share
from mpcpack.protocols.ring import result_shape
from mpcpack.protocols.with_dealer import comparison, products, waves
from mpcpack.protocols.with_dealer.dealer import Request
from mpcpack.protocols.with_dealer.kept import FEWEST_ELEMENTS, Weights
from mpcpack.protocols.with_dealer.party import MaskHolder
from mpcpack.protocols.with_dealer.supply import OwnDealer, Supply
from mpcpack.protocols.with_dealer.wide import multiply_elements, multiply_matrices, widen

_KEPT_PLANS = 1024
# Outside a model most operands are no weights, so only a large one is worth the round to find out.
_FEWEST_OUTSIDE = 1 << 14


class WithDealer(MaskHolder):
    truncate = products.truncations
    below = comparison.below
    series = waves.series
    widen = widen

    def __init__(self, key: bytes, supply: Supply | None, is_pair: bool = False) -> None:
        super().__init__(key, supply, is_pair)
        self._weights = Weights()

    def _multiply(
        self, x: Share, y: Share, shift: int, op: str, options: Options, wide: bool, own: Own
    ) -> Share:
        known = None
        # Whether to ask must not depend on what one rank has done to its own share.
        if own and op != "mul" and self._may_be_kept(max(x.size, y.size)):
            result_shape(op, x, y, options)
            known = self._weights.opened(self, own, max(shift, 0) if wide else 0)
        if shift <= 0 or not wide:
            return products.multiply(self, x, y, shift, op, options, known)
        if op == "mul":
            return multiply_elements(self, x, y, shift)
        return multiply_matrices(self, x, y, shift, op, options, known)

    def _may_be_kept(self, size: int) -> bool:
        if self.in_model:
            return size >= FEWEST_ELEMENTS
        return size >= _FEWEST_OUTSIDE and self._weights.any_marked

    def keep(self, share: torch.Tensor) -> None:
        self._weights.mark(share)

    def is_kept(self, share: torch.Tensor) -> bool:
        return self._weights.find(share) is not None

    def pretend(self, protocol: Callable[..., Any], *operands: Any) -> None:
        """The protocol runs, and uses up what is dealt for it, but the parties send nothing."""
        silent = copy.copy(self)
        vars(silent)["open"] = lambda *shares, xor=False: list(shares)
        protocol(silent, *operands)

    def as_one(self, protocol: Callable[..., Result], *operands: Any) -> Result:
        """Runs a protocol that is made of others, with one request to the dealer for them all."""
        if self._planned is not None or self.supply is None or isinstance(self.supply, OwnDealer):
            return protocol(self, *operands)
        plan = _plan(self, protocol, operands)
        self._send(plan)
        with holding(self, _planned=(planned := iter(plan))):
            result = protocol(self, *operands)
        if (unused := next(planned, None)) is not None:
            raise RuntimeError(f"The dealer was asked for {unused}, which no protocol used.")
        return result


class _Rehearsal(WithDealer):
    def __init__(self, party: MaskHolder) -> None:
        self.is_first, self.is_pair, self.in_model = True, party.is_pair, party.in_model
        self.supply = self._planned = None
        self.requests: list[Request] = []

    def ask(self, *request: Any) -> bool:
        self.requests.append(request)
        return False


_plans: dict[Hashable, list[Request]] = {}


def _outline(operand: Any, arrays: list[int]) -> tuple[Any, ...]:
    """All that a protocol may branch on: everything but the values in arrays."""
    if isinstance(operand, np.ndarray):
        arrays.append(id(operand))  # a square is one array twice
        return operand.shape, operand.dtype, arrays.index(id(operand))
    if isinstance(operand, dict):
        return dict, _outline(list(operand.items()), arrays)
    if isinstance(operand, tuple | list):
        return type(operand), *[_outline(each, arrays) for each in operand]
    return type(operand), operand


def _plan(
    party: MaskHolder, protocol: Callable[..., Any], operands: Sequence[Any]
) -> list[Request]:
    """What a protocol asks for. `MaskHolder.ask` holds the protocol to it."""
    key = protocol, party.is_pair, party.narrow_layers, _outline(operands, [])
    if key not in _plans:
        if len(_plans) >= _KEPT_PLANS:
            _plans.clear()
        protocol(rehearsal := _Rehearsal(party), *operands)
        _plans[key] = rehearsal.requests
    return _plans[key]

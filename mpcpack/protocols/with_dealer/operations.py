"""Puts the protocols that use a dealer behind the five operations."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from mpcpack.protocols.operations import Result, Share, as_array
from mpcpack.protocols.ring import result_shape
from mpcpack.protocols.with_dealer import comparison, products, rescaling, waves
from mpcpack.protocols.with_dealer.dealer import Request
from mpcpack.protocols.with_dealer.kept import FEWEST_ELEMENTS, Weights
from mpcpack.protocols.with_dealer.party import Party
from mpcpack.protocols.with_dealer.supply import RemoteDealer, Supply

_KEPT_PLANS = 1024


class WithDealer(Party):
    truncate = products.truncations
    below = comparison.below
    series = waves.series

    def __init__(self, key: bytes, supply: Supply | None) -> None:
        super().__init__(key, supply)
        self._weights = Weights()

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
        return products.multiply(self, x, y, shift, op, options)

    def product(
        self, x: torch.Tensor, y: torch.Tensor, shift: int, op: str, options: dict[str, Any]
    ) -> Share:
        if not self.in_model:
            return super().product(x, y, shift, op, options)
        left, right = as_array(x), as_array(y)
        if op == "mul":
            rescaled = rescaling.try_rescale(self, left, right, shift)
            return super().product(x, y, shift, op, options) if rescaled is None else rescaled
        known = None
        # Whether to ask must not depend on what one rank has done to its own share.
        if max(left.size, right.size) >= FEWEST_ELEMENTS:
            result_shape(op, left, right, options)
            known = self._weights.opened(self, (x, y))
        return products.multiply(self, left, right, shift, op, options, known)

    def keep(self, share: torch.Tensor) -> None:
        self._weights.mark(share)

    def is_kept(self, share: torch.Tensor) -> bool:
        return self._weights.find(share) is not None

    def as_one(self, protocol: Callable[..., Result], *operands: Any) -> Result:
        """Runs a protocol that is made of others, with one request to the dealer for them all."""
        if self._has_asked or not isinstance(self.supply, RemoteDealer):
            return protocol(self, *operands)
        self._send(_plan(protocol, operands))
        self._has_asked = True
        try:
            return protocol(self, *operands)
        finally:
            self._has_asked = False


class _Rehearsal(WithDealer):
    def __init__(self) -> None:
        self.is_first = True
        self.requests: list[Request] = []

    def ask(self, *request: Any) -> bool:
        self.requests.append(request)
        return False


_plans: dict[Hashable, list[Request]] = {}


def _outline(operands: Iterable[Any]) -> Hashable:
    return tuple(
        (each.shape, each.dtype) if isinstance(each, np.ndarray) else (type(each), each)
        for each in operands
    )


def _plan(protocol: Callable[..., Any], operands: Sequence[Any]) -> list[Request]:
    """What a protocol asks for. That may depend on the shapes of arrays, not on their values."""
    if (key := (protocol, _outline(operands))) not in _plans:
        if len(_plans) >= _KEPT_PLANS:
            _plans.clear()
        protocol(rehearsal := _Rehearsal(), *operands)
        _plans[key] = rehearsal.requests
    return _plans[key]

"""What a protocol needs from the party that runs it: masks, dealt shares and openings."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import crypten.communicator
import numpy as np
import torch
from torch.distributed import ReduceOp

from mpcpack.engine.native.dealer import Request, Shape, party_stream
from mpcpack.engine.native.supply import RemoteDealer, Supply

Result = TypeVar("Result")

_KEPT_PLANS = 1024


class Truncation(NamedTuple):
    opened: np.ndarray
    result: np.ndarray  # this party's share
    shift: int


class Party:
    def __init__(self, key: bytes, supply: Supply | None) -> None:
        """`key` is the one in common with the dealer. Rank 0 alone has a `supply`."""
        self.is_first = supply is not None
        self.supply = supply
        self.unsent: list[Request] = []  # these go with the next request
        self.last_convolution: Truncation | None = None
        self._stream = party_stream(key)
        self._has_asked = False

    def ask(self, *request: Any) -> bool:
        """Starts a protocol. False in a rehearsal, where only the shape of its result counts."""
        if not self._has_asked:
            self._send([request])
        return True

    def random(self, shape: Shape) -> np.ndarray:
        """A share, by sum or by xor, of a fresh mask."""
        return self._stream.draw(shape)

    def dealt(self, shape: Shape) -> np.ndarray:
        """A share of the next value that the recipe deals."""
        return self._stream.draw(shape) if self.supply is None else self.supply.take(shape)

    def open(self, *shares: np.ndarray, xor: bool = False) -> list[np.ndarray]:
        opened = crypten.communicator.get().all_reduce(
            list(map(torch.from_numpy, shares)),
            op=ReduceOp.BXOR if xor else ReduceOp.SUM,
            batched=True,
        )
        return [tensor.numpy() for tensor in opened]

    def plus(self, share: np.ndarray, public: Any) -> np.ndarray:
        """A share of the sum. `public` must not be the larger array."""
        return share + public if self.is_first else share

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

    def _send(self, requests: Sequence[Request]) -> None:
        unsent, self.unsent = self.unsent, []
        if self.supply is not None and (unsent or requests):
            self.supply.ask([*unsent, *requests])


class _Rehearsal(Party):
    def __init__(self) -> None:
        self.is_first = True
        self.requests: list[Request] = []

    def ask(self, *request: Any) -> bool:
        self.requests.append(request)
        return False


_plans: dict[Hashable, list[Request]] = {}


def _outline(operands: Iterable[Any]) -> Hashable:
    return tuple(each.shape if isinstance(each, np.ndarray) else each for each in operands)


def _plan(protocol: Callable[..., Any], operands: Sequence[Any]) -> list[Request]:
    """What a protocol asks for. That may depend on the shapes of arrays, not on their values."""
    if (key := (protocol, _outline(operands))) not in _plans:
        if len(_plans) >= _KEPT_PLANS:
            _plans.clear()
        protocol(rehearsal := _Rehearsal(), *operands)
        _plans[key] = rehearsal.requests
    return _plans[key]

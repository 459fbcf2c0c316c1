"""What a protocol needs from the party that runs it: masks, dealt shares and openings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpcpack.protocols.operations import Operations
from mpcpack.protocols.with_dealer.dealer import Request, Shape, party_stream
from mpcpack.protocols.with_dealer.supply import Supply


class Truncation(NamedTuple):
    opened: np.ndarray
    result: np.ndarray  # this party's share
    shift: int


class Party(Operations):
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

    def _send(self, requests: Sequence[Request]) -> None:
        unsent, self.unsent = self.unsent, []
        if self.supply is not None and (unsent or requests):
            self.supply.ask([*unsent, *requests])

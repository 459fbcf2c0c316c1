"""What a protocol needs from the party that runs it: masks, dealt shares and openings."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mpcpack.protocols.operations import Operations
from mpcpack.protocols.with_dealer.dealer import Layout, OwnCall, Request, Shape, party_stream
from mpcpack.protocols.with_dealer.supply import Supply


class MaskHolder(Operations):
    def __init__(self, key: bytes, supply: Supply | None, is_pair: bool = False) -> None:
        """`key` is the one in common with the dealer. Rank 0 alone has a `supply`."""
        self.is_first = supply is not None
        self.is_pair = is_pair
        self.supply = supply
        self.unsent: list[Request] = []  # these go with the next request
        self._stream = party_stream(key)
        self._planned: Iterator[Request] | None = None  # asked for ahead, and not yet begun

    def ask(self, *request: Any) -> bool:
        """Starts a protocol. False in a rehearsal, where only the shape of its result counts."""
        if self._planned is None:
            self._send([request])
        elif (planned := next(self._planned, None)) != request:
            raise RuntimeError(
                f"A protocol needs {request}, but the dealer was asked for {planned}. Its steps "
                "must follow from shapes and plain operands alone."
            )
        return True

    def ask_to_run(self, call: OwnCall, module: str) -> Layout | str | None:
        """Starts a function of the user's. Rank 0 learns its results' shapes, or why it failed."""
        self._send([])
        return None if self.supply is None else self.supply.ask_to_run(call, module)

    def random(self, shape: Shape) -> np.ndarray:
        """A share, by sum or by xor, of a fresh mask."""
        return self._stream.draw(shape)

    def dealt(self, shape: Shape) -> np.ndarray:
        """A share of the next value that the recipe deals."""
        return self._stream.draw(shape) if self.supply is None else self.supply.take(shape)

    def _send(self, requests: Sequence[Request]) -> None:
        requests = [*self.unsent, *requests]
        self.unsent.clear()
        if self.supply is not None and requests:
            self.supply.ask(requests)

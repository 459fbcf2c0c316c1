"""The dealer behind CrypTen's own `TTPServer`, for parties that CrypTen has started."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mpcpack.protocols.with_dealer.dealer import Corrections, Dealer, OwnCall, recipe
from mpcpack.protocols.with_dealer.supply import RemoteDealer


class ServerSupply(RemoteDealer):
    """CrypTen's client waits for each answer, so all of an operation's corrections come at once."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def _order(self, text: str) -> None:
        self._unread = self._client.ttp_request("corrections", None, text).numpy()

    def ask_to_run(self, call: OwnCall, module: str) -> str:
        return "CrypTen's TTPServer runs no code that it is sent. Use mpcpack.launch()."


def corrections(server: Any, text: str) -> torch.Tensor:
    if "dealer" not in vars(server):
        server.dealer = Dealer(server.keys)
    parts = [part.ravel() for part in server.dealer.answer(text.encode())]
    return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *parts]))


@recipe
def deal_keys(dealer: Dealer, keys: Sequence[str]) -> Corrections:
    """Starts anew from the keys that `crypten.manual_seed` has fixed."""
    vars(dealer).update(vars(Dealer(list(map(bytes.fromhex, keys)))))
    yield from ()

"""Which implementation of the five operations a party uses: that of the config's provider."""

import sys
from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

from crypten.mpc.provider.ttp_provider import TTPClient

from mpcpack._scopes import holding
from mpcpack.compat.fast.config import setting
from mpcpack.compat.keystreams import Keys
from mpcpack.compat.launching.masks import FixedKeys, current_keys
from mpcpack.compat.standing_in import add_provider
from mpcpack.protocols.operations import Operations
from mpcpack.protocols.simulated import Simulated
from mpcpack.protocols.two_party.tuples import TwoPartyTuples
from mpcpack.protocols.with_dealer.dealer import Dealer
from mpcpack.protocols.with_dealer.operations import WithDealer
from mpcpack.protocols.with_dealer.supply import OwnDealer, RemoteDealer, Supply
from mpcpack.protocols.with_dealer.ttp_server import ServerSupply
from mpcpack.wire.steps import Steps

# Each is made once for its keys, since a second would draw the same masks again.
_made: WeakKeyDictionary[Keys, dict[str, Operations]] = WeakKeyDictionary()
_steps: Steps | None = None


def in_job(steps: Steps) -> AbstractContextManager[None]:
    """Inside the block the dealer, if there is one, is the job's and not CrypTen's server."""
    return holding(sys.modules[__name__], _steps=steps)


def current() -> Operations:
    keys, provider = current_keys(), setting("mpc", "provider")
    if provider not in (made := _made.setdefault(keys, {})):
        if provider not in _PROVIDERS:
            raise ValueError(f"The native engine's providers are {', '.join(_PROVIDERS)}.")
        made[provider] = _PROVIDERS[provider](keys)
    return made[provider]


def _keys_of_rank_0(keys: Keys) -> list[bytes]:
    return [keys.pairs[rank] for rank in range(keys.world_size)]


def _dealt_by_rank_0(keys: Keys) -> Operations:
    if keys.world_size == 1:
        return Simulated(keys.pairs[0])
    supply = OwnDealer(Dealer(_keys_of_rank_0(keys))) if keys.rank == 0 else None
    return WithDealer(keys.pairs[0], supply, keys.world_size == 2)


def _dealt_by_a_third(keys: Keys) -> Operations:
    client = TTPClient.get()
    client.get_generator()  # raises in a job that has no dealer
    supply: Supply | None = None
    if keys.rank == 0:
        supply = ServerSupply(client) if _steps is None else RemoteDealer(_steps)
    if not isinstance(keys, FixedKeys):
        return WithDealer(keys.pairs[keys.world_size], supply, keys.world_size == 2)
    operations = WithDealer(keys.pairs[0], supply, keys.world_size == 2)
    if supply is not None:
        operations.unsent.append(("keys", [key.hex() for key in _keys_of_rank_0(keys)]))
    return operations


def _without_a_dealer(keys: Keys) -> Operations:
    from mpcpack.protocols.two_party.operations import TwoParty  # only jobs that use it load it

    return TwoParty(keys)


_PROVIDERS = {"TTP": _dealt_by_a_third, "2PC": _without_a_dealer, "TFP": _dealt_by_rank_0}
add_provider(TwoPartyTuples().using(current))

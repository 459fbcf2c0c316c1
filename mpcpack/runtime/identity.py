"""Which party this process is."""

import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass

from mpcpack._scopes import holding


@dataclass(frozen=True)
class Party:
    rank: int
    world_size: int


_party: Party | None = None


def current_party() -> Party:
    """The rank and world size of the party that this code runs on."""
    if _party is None:
        raise RuntimeError(
            "current_party() works only inside a party: in a function given to mpcpack.launch(), "
            "a test marked @pytest.mark.mpc, or a script started with `mpcpack run`."
        )
    return _party


def posing_as(party: Party) -> AbstractContextManager[None]:
    return holding(sys.modules[__name__], _party=party)


def party_name(rank: int, world_size: int) -> str:
    return "the dealer" if rank == world_size else f"rank {rank}"

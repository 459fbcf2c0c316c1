"""Run, test and ship secure multi-party computation written with CrypTen.

PYTEST_DONT_REWRITE: importing CrypTen imports this package, perhaps before pytest starts.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

import _mpcpack_hook
from mpcpack._lazy import lazy_names as _lazy_names
from mpcpack.errors import (
    ConversionError,
    DesyncError,
    MpcpackError,
    PackError,
    PartyError,
    PartyTimeout,
    RangeError,
)

if _TYPE_CHECKING:
    from mpcpack.models.conversion import convert
    from mpcpack.models.encrypting import encrypt_module
    from mpcpack.models.generation import generate
    from mpcpack.models.shares.store import load_shares, save_shares
    from mpcpack.models.sharing import reveal_model, share_model
    from mpcpack.models.storage.documents import pack_model, unpack_model
    from mpcpack.numerics import Comparison, compare, simulate
    from mpcpack.packing import pack_values, unpack_values
    from mpcpack.protocols.own import dealt
    from mpcpack.runtime import (
        Parties,
        Party,
        current_party,
        join,
        launch,
        per_rank,
        run_multiprocess,
        run_party,
    )
    from mpcpack.tables import join_tables
    from mpcpack.wire import Fault, Network

__version__ = "0.2.0"

__all__ = [
    "Comparison",
    "ConversionError",
    "DesyncError",
    "Fault",
    "MpcpackError",
    "Network",
    "PackError",
    "Parties",
    "Party",
    "PartyError",
    "PartyTimeout",
    "RangeError",
    "compare",
    "convert",
    "current_party",
    "dealt",
    "encrypt_module",
    "generate",
    "join",
    "join_tables",
    "launch",
    "load_shares",
    "pack_model",
    "pack_values",
    "per_rank",
    "reveal_model",
    "run_multiprocess",
    "run_party",
    "save_shares",
    "share_model",
    "simulate",
    "unpack_model",
    "unpack_values",
]

_PUBLIC_MODULES = ("numerics", "testing", "utils", "weights")
_load = _lazy_names(
    __name__,
    {
        "packing": "pack_values unpack_values",
        "protocols.own": "dealt",
        "wire": "Fault Network",
        "runtime": "Parties Party current_party join launch per_rank run_multiprocess run_party",
        "models.conversion": "convert",
        "models.encrypting": "encrypt_module",
        "models.generation": "generate",
        "models.shares.store": "load_shares save_shares",
        "models.sharing": "reveal_model share_model",
        "models.storage.documents": "pack_model unpack_model",
        "numerics": "Comparison compare simulate",
        "tables": "join_tables",
    },
)

# mpcpack needs a repaired CrypTen even where the start-up hook is turned off.
_mpcpack_hook.install()


def __getattr__(name: str) -> object:
    return _import_module(f"mpcpack.{name}") if name in _PUBLIC_MODULES else _load(name)


def __dir__() -> list[str]:
    return sorted([*__all__, *_PUBLIC_MODULES, "__version__"])

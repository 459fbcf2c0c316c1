"""Runs a function on several parties. The caller's side of this imports no torch."""

from mpcpack.runtime.identity import Party, current_party
from mpcpack.runtime.parties import Parties, join, launch, run_multiprocess, run_party
from mpcpack.runtime.shipping.calls import per_rank

__all__ = [
    "Parties",
    "Party",
    "current_party",
    "join",
    "launch",
    "per_rank",
    "run_multiprocess",
    "run_party",
]

"""Runs CrypTen in one process, as rank 0 of a world in which all other shares are zero.

A share is then the value itself, and everything above the communicator runs unchanged.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import crypten
from crypten.communicator import InProcessCommunicator
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor, beaver, converters

from mpcpack._scopes import holding
from mpcpack.compat.patching import Method
from mpcpack.compat.standing_in import standing_alone
from mpcpack.compat.stubs import Hook, observable, observing
from mpcpack.errors import MpcpackError
from mpcpack.numerics.settings import Settings, using_settings
from mpcpack.runtime import identity
from mpcpack.runtime.ranges.watcher import Watcher
from mpcpack.wire.steps import off_the_record

# These choose how parties cooperate, never what they compute.
_WITHOUT_PARTIES = {"mpc.provider": "TFP", "mpc.protocol": "beaver", "mpc.active_security": False}


class NeedsParties(MpcpackError):
    """The function exchanges messages that a simulation cannot stand in for."""


class _LoneCommunicator(InProcessCommunicator):
    """Holds the only share that is not zero, so that every collective returns its input."""

    rank = 0

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self._name = "rank0"
        self.reset_communication_stats()

    def barrier(self) -> None:
        pass

    def all_reduce(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        return [tensor.clone() for tensor in input] if isinstance(input, list) else input.clone()

    reduce = all_reduce

    def broadcast(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        return input

    def broadcast_obj(self, obj: Any, src: int, group: Any = None) -> Any:
        return self._refuse() if obj is None else obj

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise NeedsParties(
            "A simulation has no other parties to exchange messages with. Pass every party's data "
            "in as an input, or run this function with mpcpack.launch()."
        )

    send = recv = isend = irecv = send_obj = recv_obj = scatter = gather = all_gather = _refuse


def is_simulating() -> bool:
    return isinstance(crypten.communicator.get(), _LoneCommunicator)


def _as_rank_0(share: Method, self: Any, *args: Any, src: Any = 0, **kwargs: Any) -> None:
    is_party = src in range(crypten.communicator.get().get_world_size())
    share(self, *args, src=0 if is_party else src, **kwargs)


def _as_one_party(protocol: Method, *args: Any, **kwargs: Any) -> Any:
    """For those of CrypTen's protocols that take each party's share in turn."""
    with holding(crypten.communicator.get(), world_size=1):
        return protocol(*args, **kwargs)


_HOOKS: list[Hook] = [
    (ArithmeticSharedTensor, "__init__", _as_rank_0),
    (BinarySharedTensor, "__init__", _as_rank_0),
    (converters, "_A2B", _as_one_party),
    (MPCTensor, "_eqz_2PC", lambda _, x: x._ltz().add((-x)._ltz()).neg().add(1)),
    (beaver, "truncate", lambda _, x, y: _as_one_party(x.div_, y)),
    (MPCTensor, "__repr__", lambda _, x: f"MPCTensor(simulated, {x.get_plain_text()})"),
]
for _owner, _name, _ in _HOOKS:
    observable(_owner, _name)

_one_at_a_time = threading.RLock()


@contextmanager
def simulating(settings: Settings, world_size: int, seed: int = 0) -> Iterator[None]:
    """Inside the block CrypTen needs no parties. Its state is put back afterwards."""
    if not _one_at_a_time.acquire(blocking=False):
        raise MpcpackError(
            "Another thread is in a simulation, and CrypTen has one state for the whole "
            "process. Run simulate() and compare() one after another, or in separate processes."
        )
    try:
        with (
            off_the_record(),
            using_settings(settings | _WITHOUT_PARTIES),
            standing_alone(_LoneCommunicator(world_size), seed % 2**62),
            identity.posing_as(identity.Party(0, world_size)),
            Watcher().watching(),
            crypten.enable_grad(),
            observing("simulation", _HOOKS),
        ):
            yield
    finally:
        _one_at_a_time.release()

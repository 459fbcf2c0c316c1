"""Sends torch.distributed's own calls on CrypTen's group through the communicator.

A program may pair `dist.isend(..., group=comm.get().main_group)` on one rank with
`comm.get().recv(...)` on another. Both halves must then take the same path.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any

import torch.distributed as dist

from mpcpack.compat.standing_in import wrapping_distributed
from mpcpack.wire.communicator import PartyCommunicator, Request


def routing_raw_calls(communicator: PartyCommunicator) -> AbstractContextManager[None]:
    def recv(tensor: Any, src: int | None = None) -> int:
        communicator.irecv(tensor, src).wait()
        return communicator.last_sender

    def broadcast(tensor: Any, src: int, async_op: bool = False) -> Request | None:
        communicator.broadcast(tensor, src)
        return Request(None) if async_op else None

    def all_reduce(
        tensor: Any, op: Any = dist.ReduceOp.SUM, async_op: bool = False
    ) -> Request | None:
        tensor.data.copy_(communicator.all_reduce(tensor, op))
        return Request(None) if async_op else None

    def route(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        signature, understood = inspect.signature(original), inspect.signature(ours).parameters

        @wraps(original)
        def routed(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            on_our_group = given.pop("group", None) is communicator.main_group
            if on_our_group and given.keys() <= understood.keys():
                return ours(given.pop("tensor"), **given)
            return original(*args, **kwargs)

        return routed

    calls: dict[str, Callable[..., Any]] = {
        "recv": recv,
        "broadcast": broadcast,
        "all_reduce": all_reduce,
    }
    calls.update({name: getattr(communicator, name) for name in ("send", "isend", "irecv")})
    return wrapping_distributed({name: partial(route, ours) for name, ours in calls.items()})

"""Sends torch.distributed's own calls on CrypTen's group through the communicator.

A program may pair `dist.isend(..., group=comm.get().main_group)` on one rank with
`comm.get().recv(...)` on another. Both halves must then take the same path.
"""

import inspect
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch.distributed as dist

from mpcpack.compat.patching import Method
from mpcpack.compat.standing_in import wrapping_distributed
from mpcpack.wire.communicator import PartyCommunicator, Request

_WITHOUT_A_GROUP = (
    *("init_process_group", "new_group", "barrier", "broadcast", "all_reduce", "reduce"),
    *("send", "recv", "isend", "irecv", "batch_isend_irecv", "gather", "all_gather", "scatter"),
    *("all_gather_into_tensor", "reduce_scatter", "all_to_all", "all_to_all_single"),
    *("broadcast_object_list", "all_gather_object", "gather_object", "scatter_object_list"),
    *("send_object_list", "recv_object_list", "get_rank", "get_world_size"),
)

NO_GROUP = object()  # stands for torch's process group in a job that has none


def refusing_raw_calls(reason: str) -> AbstractContextManager[None]:
    """For a job without a process group. torch's own error would advise making one."""

    def refuse(original: Method, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"torch.distributed.{original.__name__} is refused {reason}.")

    return wrapping_distributed(dict.fromkeys(_WITHOUT_A_GROUP, refuse))


def routing_raw_calls(
    communicator: PartyCommunicator, as_default_group: bool
) -> AbstractContextManager[None]:
    """`as_default_group` is for a job where torch has none, and takes calls that name no group."""
    groups = [communicator.main_group, *([None] if as_default_group else [])]

    def recv(tensor: Any, src: int | None = None) -> int:
        communicator.irecv(tensor, src).wait()
        return communicator.last_sender

    def broadcast(tensor: Any, src: int) -> None:
        communicator.broadcast(tensor, src)

    def all_reduce(tensor: Any, op: Any = dist.ReduceOp.SUM) -> None:
        tensor.data.copy_(communicator.all_reduce(tensor, op))

    def reduce(tensor: Any, dst: int, op: Any = dist.ReduceOp.SUM) -> None:
        if (total := communicator.reduce(tensor, dst, op)) is not None:
            tensor.data.copy_(total)

    def all_gather(tensor: Any, tensor_list: list[Any]) -> None:
        for target, gathered in zip(tensor_list, communicator.all_gather(tensor), strict=True):
            target.data.copy_(gathered)

    def route(ours: Method, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        group, is_async = given.pop("group", None), given.pop("async_op", False)
        if group not in groups or not given.keys() <= inspect.signature(ours).parameters.keys():
            return original(*args, **kwargs)
        result = ours(*[given.pop("tensor")] if "tensor" in given else [], **given)
        return Request(None) if is_async else result

    calls: dict[str, Any] = {call.__name__: call for call in (recv, broadcast, all_reduce)}
    names = ["send", "isend", "irecv"]
    if as_default_group:
        calls |= {"reduce": reduce, "all_gather": all_gather, "is_initialized": lambda: True}
        names += ["barrier", "get_rank", "get_world_size"]
    calls |= {name: getattr(communicator, name) for name in names}
    return wrapping_distributed({name: partial(route, ours) for name, ours in calls.items()})

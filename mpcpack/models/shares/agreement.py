"""Runs a step on every party, so that a failure on one is raised on all."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import crypten
import numpy as np
import torch

from mpcpack.errors import MpcpackError, PackError
from mpcpack.wire.steps import between_hosts

_WITHHELD = "that party failed, and only its host is told why."
_LONGEST_REPORT = 1 << 20
# The most specific first. Only these are ever built from another party's word.
_ERRORS: dict[str, type[Exception]] = {
    error.__name__: error
    for error in (PackError, TypeError, PermissionError, OSError, MpcpackError)
}


def own_rank(function: str, **ranks: int) -> int:
    """For a function that every party calls, with the ranks that it was given."""
    if not crypten.is_initialized():
        raise MpcpackError(
            f"{function}() runs inside a party, on every party. Call it from a function that you "
            "pass to mpcpack.launch()."
        )
    world_size = crypten.communicator.get().get_world_size()
    for role, rank in ranks.items():
        if type(rank) is not int or not 0 <= rank < world_size:
            raise ValueError(f"{role} must be a rank from 0 to {world_size - 1}, not {rank!r}.")
    return int(crypten.communicator.get().get_rank())


def on_every_party(step: Callable[[], Any], undo: Callable[[], None] | None = None) -> list[Any]:
    """Returns each party's result, which all of them learn. Results must be JSON values.

    `undo` runs where the step succeeded, if it is known to have failed elsewhere. It does not run
    when the connection breaks, since the others may then have gone on.
    """
    cause, own = None, crypten.communicator.get().get_rank()
    try:
        report = {"result": step()}
    except Exception as error:
        cause = error
        kind = next((name for name, cls in _ERRORS.items() if isinstance(error, cls)), None)
        report = {"error": kind, "message": (str(error) if kind else repr(error))[:2000]}
    is_private = cause and between_hosts()  # its text may hold paths, names and values
    reports = _exchange(report | {"message": _WITHHELD} if is_private else report)
    for rank, each in [(own, report)] if is_private else enumerate(reports):
        if "error" in each:
            if undo and not cause:
                with suppress(OSError):
                    undo()
            raise _ERRORS.get(each["error"], MpcpackError)(
                f"On rank {rank}: {each['message']}"
            ) from cause
    return [each["result"] for each in reports]


def _exchange(report: dict[str, Any]) -> list[dict[str, Any]]:
    communicator = crypten.communicator.get()
    text = json.dumps(report).encode()
    longest = max(int(size) for size in communicator.all_gather(torch.tensor([len(text)])))
    if longest > _LONGEST_REPORT:
        raise PackError(f"A party announced a report of {longest:,} bytes about its shares.")
    # CrypTen gathers int64 only. JSON ignores the spaces that pad the text.
    words = np.frombuffer(text.ljust(longest + -longest % 8), np.int64)
    gathered = communicator.all_gather(torch.tensor(words))
    return [json.loads(each.numpy().tobytes()) for each in gathered]

"""`crypten.mpc.run_multiprocess`.

Its ranks stay forks of the caller, because programs count on all that a fork has: global tensors,
seeds, open files. Each rank runs `crypten.init()`, which draws fresh keys from the OS.
"""

import ctypes
import io
import logging
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial, wraps
from multiprocessing.connection import Connection, wait
from types import FunctionType
from typing import Any

import crypten
import torch
from crypten.communicator import DistributedCommunicator

from mpcpack import _system
from mpcpack.compat import starting
from mpcpack.compat.job_pickling import JobPickler
from mpcpack.compat.patching import Patch

_SETTLE_SECONDS = 1.0  # for the cause to show itself, should its echo have come first
_LOOK_SECONDS = 1.0  # a dead rank's own children hold its pipes open, so no wait would end

_launcher = Patch("run-multiprocess", "It lost tensors, hung on large results, and hid failures.")


class _ResultPickler(JobPickler):
    """Copies a lambda or a local class. The caller knows the rest of its script by name."""

    def reducer_override(self, obj: Any) -> Any:
        is_named = isinstance(obj, type | FunctionType) and "<" not in obj.__qualname__
        if is_named and obj.__module__ == "__main__":
            return NotImplemented
        return super().reducer_override(obj)


@dataclass
class _Rank:
    name: str
    process: Any
    pipe: Connection
    result: bytes | None = None
    raised: tuple[float, str] | None = None  # when, and the traceback

    @property
    def failed(self) -> bool:
        return self.raised is not None or bool(self.process.exitcode)

    def read(self) -> None:
        with suppress(EOFError, OSError):  # it died, and its exit code says how
            if self.pipe.poll():
                self.result, self.raised = self.pipe.recv()
        self.pipe.close()

    def end(self) -> None:
        self.pipe.close()
        self.process.kill()
        self.process.join()


@_launcher.instead((crypten.mpc, crypten.mpc.context), "run_multiprocess")
def run_multiprocess(world_size: int, maxsize: int | None = None) -> Callable[..., Any]:
    """A decorator: each call runs the function on `world_size` forks of this process.

    The call gives the results in rank order, or logs the first failure and gives None. Results of
    any size come back, so `maxsize` has no effect.
    """

    def decorate(func: Callable[..., Any]) -> Callable[..., list[Any] | None]:
        @wraps(func)
        def on_all_ranks(*args: Any, **kwargs: Any) -> list[Any] | None:
            return run_forks(partial(func, *args, **kwargs), world_size)

        return on_all_ranks

    return decorate


def run_forks(call: Callable[[], Any], world_size: int) -> list[Any] | None:
    calls = {f"rank {rank}": call for rank in range(world_size)}
    if crypten.mpc.ttp_required():
        calls["the dealer"] = _deal
    with ExitStack() as cleanup:
        cleanup.enter_context(_without_communicator())
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mpcpack-"))
        variables = {
            "WORLD_SIZE": str(world_size),
            "RENDEZVOUS": f"file://{folder}/store",
            "DISTRIBUTED_BACKEND": "gloo",
        }
        ranks = []
        for number, (name, own) in enumerate(calls.items()):
            ranks.append(_fork(name, own, {**variables, "RANK": str(number)}))
            cleanup.callback(ranks[-1].end)
        _watch(ranks)
        if any(rank.failed for rank in ranks):
            logging.error("One of the parties failed. %s", _explain(ranks))
            return None
    return [pickle.loads(rank.result) for rank in ranks[:world_size] if rank.result is not None]


@contextmanager
def _without_communicator() -> Iterator[None]:
    """A caller that has run `crypten.init()` must not pass its connections on to the ranks."""
    if not DistributedCommunicator.is_initialized():
        yield
        return
    provider = "TTP" if DistributedCommunicator.get().ttp_initialized else "TFP"
    crypten.uninit()
    try:
        yield
    finally:
        with crypten.cfg.temp_override({"mpc.provider": provider}):
            crypten.init()


def _fork(name: str, call: Callable[[], Any], variables: dict[str, str]) -> _Rank:
    ours, theirs = multiprocessing.Pipe(duplex=False)
    # A fork cannot use CUDA after its parent has, which is why programs choose another method.
    chosen = multiprocessing.get_start_method(allow_none=True)
    context: Any = multiprocessing.get_context(chosen if torch.cuda.is_initialized() else "fork")
    process = context.Process(
        target=_live, args=(call, variables, theirs, _stop_openmp_threads()), name=name
    )
    with theirs, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
        process.start()
    return _Rank(name, process, ours)


def _stop_openmp_threads() -> bool:
    """A fork has none of its parent's threads, and would wait for them at its first large op."""
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    return pause is not None and pause(1) == 0  # they start again when they are needed


def _live(
    call: Callable[[], Any], variables: dict[str, str], pipe: Connection, may_use_threads: bool
) -> None:
    _system.end_with_parent(multiprocessing.parent_process())
    if not may_use_threads:
        torch.set_num_threads(1)
    os.environ.update(variables)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _system.loopback_interface())
    starting.supervised = True
    try:
        crypten.init()
        _ResultPickler(result := io.BytesIO()).dump(call())
        if crypten.is_initialized():
            crypten.uninit()
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            raise
        # Before the connections close, so that the failures which follow from this come later.
        pipe.send((None, (time.monotonic(), traceback.format_exc())))
        raise SystemExit(1) from None
    pipe.send((result.getvalue(), None))


def _deal() -> None:
    warnings.filterwarnings("ignore", "CrypTen is already initialized")
    crypten.mpc.provider.TTPServer()  # it serves until rank 0 is done, and is no result


def _watch(ranks: list[_Rank]) -> None:
    """Takes results as they come, until all have ended or one has failed."""
    deadline = None
    while running := [rank for rank in ranks if rank.process.is_alive() or not rank.pipe.closed]:
        if deadline is None and any(rank.failed for rank in ranks):
            deadline = time.monotonic() + _SETTLE_SECONDS
        sources = [rank.process.sentinel for rank in running]
        sources += [rank.pipe for rank in running if not rank.pipe.closed]
        ready = wait(sources, deadline - time.monotonic() if deadline else _LOOK_SECONDS)
        if deadline and not ready:
            return
        for rank in running:
            if rank.process.sentinel in ready or rank.pipe in ready or not rank.process.is_alive():
                rank.read()
            if rank.process.sentinel in ready:
                rank.process.join()


def _explain(ranks: list[_Rank]) -> str:
    # One that died without a word was killed, which no other rank's failure brings about.
    first = min((rank for rank in ranks if rank.failed), key=lambda rank: rank.raised or (0.0, ""))
    if first.raised is None:
        code = first.process.exitcode
        how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
        return f"First, {first.name} {how}."
    returned = ", ".join(rank.name for rank in ranks if rank.result is not None)
    return f"First, {first.name} raised:\n{first.raised[1]}{returned and f'Returned: {returned}.'}"

"""The public ways to run a function on parties."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

from mpcpack.runtime.options import parse_options
from mpcpack.runtime.processes.forking import start_fork_server
from mpcpack.runtime.processes.pool import Outcome, Pool, shape_of
from mpcpack.runtime.shipping.calls import require_callable
from mpcpack.wire.cost import Cost
from mpcpack.wire.records import Event

__tracebackhide__ = True
Result = TypeVar("Result")


class Parties:
    """Warm processes that run one job after another. Use it as a context manager.

    Options: `timeout` in seconds, `seed`, `engine` ("native" or "crypten"), `provider` ("TTP",
    "2PC" or "TFP"), `config`, `transport` ("gloo" or "shm"), `checks`, `check_overflow`, `network`,
    `faults` and `record`. Each applies to every job.
    """

    def __init__(self, world_size: int = 2, **options: Any) -> None:
        self._options = parse_options(world_size, options)
        self._pool = Pool()
        self._outcome: Outcome | None = None
        self._closed = False
        start_fork_server()

    @property
    def world_size(self) -> int:
        return self._options.world_size

    @property
    def cost(self) -> Cost | None:
        """The communication of the last job; None before the first, and after one that failed."""
        return self._outcome.cost if self._outcome else None

    @property
    def transcript(self) -> tuple[tuple[Event, ...], ...] | None:
        """Each rank's view of the last job, with `record=True`; else None."""
        return (self._outcome.transcript or None) if self._outcome else None

    def run(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> list[Result]:
        """Calls `fn(*args, **kwargs)` on every rank, and returns the results in rank order."""
        require_callable(fn)
        with self._pool.lock:
            self._require_open()
            self._outcome = None
            self._outcome = self._run(fn, args, kwargs)
            results, self._outcome.results = self._outcome.results, []
        return results

    def close(self) -> None:
        with self._pool.lock:
            self._closed = True
            self._pool.close()

    def __enter__(self) -> "Parties":
        with self._pool.lock:
            self._require_open()
            self._pool.start(shape_of(self._options))
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("Parties cannot be sent to another process")

    def __repr__(self) -> str:
        return f"<Parties world_size={self.world_size}{', closed' if self._closed else ''}>"

    def _run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome:
        return self._pool.run(fn, args, kwargs, self._options)

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("These parties are closed. Make new ones with mpcpack.Parties().")


def launch(
    fn: Callable[..., Result], *args: Any, world_size: int = 2, **options: Any
) -> list[Result]:
    """Calls `fn(*args)` on fresh processes, and returns the results in rank order.

    The options are those of `Parties`. Any failure raises PartyError.
    """
    with closing(Parties(world_size, **options)) as parties:
        return parties.run(fn, *args)


def run_multiprocess(
    world_size: int, maxsize: int | None = None, **options: Any
) -> Callable[[Callable[..., Result]], Callable[..., list[Result]]]:
    """CrypTen's decorator: each call of the function runs it on `world_size` fresh processes.

    `maxsize` is accepted for CrypTen's sake; results here have no limit to raise.
    """
    if callable(world_size):
        raise TypeError("run_multiprocess needs a world size: @run_multiprocess(world_size=2)")
    parse_options(world_size, options)

    def decorate(fn: Callable[..., Result]) -> Callable[..., list[Result]]:
        @functools.wraps(fn)
        def on_all_ranks(*args: Any, **kwargs: Any) -> list[Result]:
            with closing(Parties(world_size, **options)) as parties:
                return parties.run(fn, *args, **kwargs)

        return on_all_ranks

    return decorate


def run_party(
    fn: Callable[..., Result],
    rank: int,
    world_size: int,
    master_addr: str,
    master_port: int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    secret: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Result:
    """Runs one rank of a job whose other ranks are started elsewhere, and returns its result.

    Rank 0 listens at the master address. All hosts hold one `secret` file, by default in the user's
    config folder, and talk over mutual TLS. Beside the options of `Parties` there are `interface`
    and `join_timeout`. With provider="TTP", the rank `world_size` is the dealer, and ignores `fn`.
    """
    from mpcpack.runtime.hosts.joining import own_result, parse_cluster

    given = {**options, "secret": secret}
    place, checked = parse_cluster(rank, world_size, master_addr, master_port, given)
    return own_result(place, checked, (fn, args, dict(kwargs or {})))


def join(
    fn: Callable[..., Result],
    *args: Any,
    roster: str | os.PathLike[str],
    key: str | os.PathLike[str],
    listen: str | None = None,
    **options: Any,
) -> Result:
    """Runs one party of a job between organisations, over mutual TLS, and returns its result.

    `key` tells its rank in the `roster` file; the dealer ignores `fn`, and returns None. `listen`
    is the local "host:port", where that is not the roster's. Beside the options of `Parties`, less
    `seed` and `transport`, there are `join_timeout` and `allow_different_programs`.
    """
    from mpcpack.runtime.hosts.joining import own_result, parse_membership

    return own_result(*parse_membership(roster, key, listen, options), (fn, args, {}))

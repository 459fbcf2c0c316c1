"""Carries the caller's environment, folder and import path to a rank, job by job."""

import importlib
import logging
import os
import sys

from mpcpack.runtime.messages import Seat, Surroundings


def _environment() -> dict[bytes, bytes]:
    # Copying through os.environ's own methods would be a third of an empty job's time.
    raw = getattr(os.environb, "_data", os.environb)
    return dict(raw)


def capture(sharers: int) -> Surroundings:
    """The caller's surroundings, with its threads shared out among `sharers` ranks."""
    threads = len(os.sched_getaffinity(0))
    if (torch := sys.modules.get("torch")) is not None:
        threads = min(threads, torch.get_num_threads())
    elif os.environ.get("OMP_NUM_THREADS", "").isdigit():
        threads = min(threads, int(os.environ["OMP_NUM_THREADS"]))
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        directory = None
    path, argv = [str(entry) for entry in sys.path], list(sys.argv)
    level = logging.getLogger().level
    return Surroundings(_environment(), directory, path, argv, level, max(1, threads // sharers))


def rank_variables(seat: Seat) -> dict[str, str]:
    variables = {
        "RANK": str(seat.rank),
        "WORLD_SIZE": str(seat.world_size),
        "RENDEZVOUS": "env://",
        "MASTER_ADDR": seat.master_addr,
        "MASTER_PORT": str(seat.master_port),
        "DISTRIBUTED_BACKEND": "gloo",
    }
    return {**variables, "GLOO_SOCKET_IFNAME": seat.interface} if seat.interface else variables


def adopt(surroundings: Surroundings, seat: Seat) -> None:
    own = {name.encode(): value.encode() for name, value in rank_variables(seat).items()}
    wanted, present = {**surroundings.environment, **own}, _environment()
    if wanted != present:
        for name in present.keys() - wanted.keys():
            del os.environb[name]
        os.environb.update(wanted.items() - present.items())
    if surroundings.directory is not None:
        os.chdir(surroundings.directory)
    if sys.path != surroundings.path:
        sys.path[:] = surroundings.path
        importlib.invalidate_caches()
    sys.argv = surroundings.argv
    if logging.getLogger().level != surroundings.log_level:
        logging.getLogger().setLevel(surroundings.log_level)

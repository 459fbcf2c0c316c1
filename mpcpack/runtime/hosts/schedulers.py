"""What torchrun and Slurm tell a party, and how it shares the master port with torchrun."""

import os
import re
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

JOIN_SECONDS = 120.0
_PORT_KEY = "mpcpack/directory"

# The first name in a list such as "gpu[03-05,09]-ib,cpu7".
_FIRST_HOST = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_RANGE = re.compile(r"\[(\d+)[^\]]*\]")

RANK_VARIABLES = ["RANK", "SLURM_PROCID"]
WORLD_SIZE_VARIABLES = ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]


def first_slurm_host() -> str | None:
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    first = _FIRST_HOST.match(nodes or os.environ.get("SLURM_NODELIST", ""))
    return _RANGE.sub(r"\1", first[0]) if first else None


def agent_holds(port: int) -> bool:
    has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return has_store and os.environ.get("MASTER_PORT") == str(port)


class Agent:
    """torchrun's agent has the master port, so rank 0 takes another and leaves word in its store.

    Anyone can write to that store. A false port only leads to a handshake that fails, and after an
    elastic restart the new rank 0 writes over the old one's.
    """

    def __init__(self, master: tuple[str, int]) -> None:
        self._master = master

    @cached_property
    def _store(self) -> Any:
        from torch.distributed import TCPStore

        return TCPStore(*self._master, timeout=timedelta(seconds=10), wait_for_workers=False)

    def post_port(self, port: int) -> None:
        self._store.set(_PORT_KEY, str(port))

    def posted_port(self) -> int | None:
        with suppress(RuntimeError, ValueError):  # the deadline reports an agent that is gone
            if self._store.check([_PORT_KEY]):
                return int(self._store.get(_PORT_KEY)) % 65536
        return None

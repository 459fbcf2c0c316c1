"""Repairs to CrypTen's own ways of starting parties."""

import logging
import os
import socket
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpcpack.compat.patching import Method, Patch

# Set in the environment of a script that mpcpack runs on several ranks, and so in its children.
# It names a file that a refusal leaves, since a script may not ask how its children ended.
IN_SCRIPT = "MPCPACK_IN_SCRIPT"
_REFUSAL = (
    "This script starts parties of its own, but mpcpack already runs it on every rank, so each "
    "rank would start a separate job. Run it with plain python, or have it call its function "
    f"directly. If you do want a job within a rank, delete {IN_SCRIPT} from os.environ first."
)
_UNPROTECTED = (
    "crypten.init() has met parties on other hosts by CrypTen's own means, which mpcpack cannot "
    "protect: anyone on the network can read the shares and keys, or join. Start the script with "
    "`mpcpack party` on each host, which uses mutual TLS."
)
_PATIENCE_SECONDS = 3.0
supervised = False  # whether this process's parent has started the others, and watches them

_init = Patch(
    "silent-init", "It waited in silence for absent parties, and met others in the clear."
)


def refuse_parties_in_script() -> None:
    if IN_SCRIPT in os.environ:
        with suppress(OSError):
            Path(os.environ[IN_SCRIPT]).touch()
        raise RuntimeError(_REFUSAL)


@contextmanager
def without_parties_of_its_own() -> Iterator[None]:
    """Surrounds a script. Fails if it, or any process that it starts, tries to start parties."""
    trace = Path(tempfile.gettempdir(), f"mpcpack-{os.urandom(16).hex()}")
    os.environ[IN_SCRIPT] = str(trace)
    try:
        yield
        if trace.exists():
            raise RuntimeError(_REFUSAL)
    finally:
        trace.unlink(missing_ok=True)


def _awaited(rank: str, world_size: int, has_dealer: bool) -> str:
    others = [f"the other parties (WORLD_SIZE is {world_size})"] if world_size > 1 else []
    dealer = [f"the dealer of the TTP provider (rank {world_size})"] if has_dealer else []
    is_dealer = rank == str(world_size)
    whom = "the parties" if is_dealer else " and ".join(others + dealer)
    where = (
        f"at {os.environ['RENDEZVOUS']}."
        if "RENDEZVOUS" in os.environ
        else "at a file with a random name, which they cannot know, since RENDEZVOUS is not set."
    )
    return (
        f"crypten.init() on rank {rank} waits for {whom} {where} Start the script with "
        f"`mpcpack party` on each host{', and `mpcpack party --dealer` on one more' * has_dealer}"
        ", or with `mpcpack run` on one machine."
    )


def _has_peers_elsewhere() -> bool:
    """Hosts may have one name, but not one running kernel and network namespace."""
    import torch

    network, boot = Path("/proc/self/ns/net"), Path("/proc/sys/kernel/random/boot_id")
    host = socket.gethostname()
    if network.exists():
        host += f"{boot.read_text()} {network.stat().st_ino}"
    own = torch.tensor([zlib.crc32(host.encode())])
    hosts = [torch.empty_like(own) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(hosts, own)
    return any(other != own for other in hosts)


@_init.around("crypten.communicator:DistributedCommunicator", "initialize")
def _join(original: Method, cls: type, rank: int, world_size: int, init_ttp: bool = False) -> None:
    size = int(os.environ.get("WORLD_SIZE", world_size))
    if size > 1:
        refuse_parties_in_script()
    if supervised or size + init_ttp < 2:
        original(cls, rank, world_size, init_ttp)
        return
    warn = logging.getLogger("mpcpack").warning
    message = _awaited(os.environ.get("RANK", str(rank)), size, init_ttp)
    # No error, since the others may be late, or may have seeded the same random name.
    notice = threading.Timer(_PATIENCE_SECONDS, warn, ["%s", message])
    notice.start()
    try:
        original(cls, rank, world_size, init_ttp)
    finally:
        notice.cancel()
    if _has_peers_elsewhere():
        warn(_UNPROTECTED)

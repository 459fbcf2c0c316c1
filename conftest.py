"""What this repository's own tests need. Users of mpcpack need no conftest."""

import gc
import os
import socket
import time
from collections import OrderedDict

import pytest

import mpcpack

WARM_POOLS = 6

# Otherwise torch's idle threads spin on the cores that the other worker's ranks need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection_finish():
    gc.freeze()  # what the imports made stays, so later collections need not visit it


@pytest.fixture(scope="session")
def warm():
    """Gives `Parties` for these options that stay warm between tests. Do not close them."""
    pool = OrderedDict()

    def get(world_size=2, **options):
        options.setdefault("timeout", 300)
        key = repr((world_size, sorted(options.items())))
        pool[key] = parties = pool.pop(key, None) or mpcpack.Parties(world_size, **options)
        if len(pool) > WARM_POOLS:
            parties_idle_longest = pool.popitem(last=False)[1]
            parties_idle_longest._pool.close()  # they start again if a test still holds them
        return parties

    yield get
    for parties in pool.values():
        parties.close()


@pytest.fixture
def wait_until():
    """Waits for another process to bring something about, and returns whether it did."""

    def wait(condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)
        return bool(condition())

    return wait


@pytest.fixture
def free_port():
    """A loopback port that stays reserved: bound for reuse, but not listening."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]

"""Derives every seed of a test from the run's seed and the test's name alone."""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pytest


def derive(seed: int, *names: object) -> int:
    return int.from_bytes(hashlib.shake_128(repr((seed, *names)).encode()).digest(8), "little")


def name_of(item: pytest.Function) -> str:
    """Unlike the node id, this is the same from any root folder and under any scheduler."""
    return f"{item.path.name}::{item.getmodpath()}"


@contextmanager
def seeding_this_process(seed: int) -> Iterator[None]:
    """Makes the data that ordinary fixtures draw a part of the replay."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        random.seed(seed)
        if (numpy := sys.modules.get("numpy")) is not None:
            restore.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed >> 32)
        if (torch := sys.modules.get("torch")) is not None:
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield

"""Derives every seed of a test from the run's seed and the test's name alone."""

import hashlib
import random
import sys

import pytest


def derive(seed: int, *names: object) -> int:
    return int.from_bytes(hashlib.shake_128(repr((seed, *names)).encode()).digest(7), "little")


def name_of(item: pytest.Function) -> str:
    """Unlike the node id, this is the same from any root folder and under any scheduler."""
    return f"{item.path.name}::{item.getmodpath()}"


def seed_this_process(seed: int) -> None:
    """Makes the data that ordinary fixtures draw a part of the replay."""
    random.seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(seed % 2**31)
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(seed >> 24 ^ seed)

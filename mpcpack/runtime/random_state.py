"""The state of the public generators: torch's, NumPy's and Python's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

RandomState = tuple[torch.Tensor, Any, Any]


def random_state() -> RandomState:
    return torch.get_rng_state(), numpy.random.get_state(), random.getstate()


def _restore(state: RandomState) -> None:
    torch.set_rng_state(state[0])
    numpy.random.set_state(state[1])
    random.setstate(state[2])


@contextmanager
def drawing_from(start: RandomState | int) -> Iterator[None]:
    """The block starts from this state or 64-bit seed, and its caller's draws are not disturbed."""
    before = random_state()
    if isinstance(start, int):
        torch.default_generator.manual_seed(start)
        numpy.random.seed(start >> 32)
        random.seed(start)
    else:
        _restore(start)
    try:
        yield
    finally:
        _restore(before)

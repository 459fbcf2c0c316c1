"""The Fourier series that stand for smooth functions."""

import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple

WEIGHT_BITS = 28
_COARSE_BITS = 16


class Curve(NamedTuple):
    """A series that fits a function from `low` to `high`."""

    low: float
    high: float
    period: float
    constant: int
    weights: list[list[int]]  # of the cosine and the sine of each multiple


@cache
def curves() -> dict[str, Curve]:
    """Stored, since hosts that fitted them would differ in the last bits, and so in the result."""
    stored = json.loads(files(__package__).joinpath("curves.json").read_bytes())
    return {name: Curve(*fields) for name, fields in stored.items()}


def curve_for(name: str, bits: int) -> str:
    """More fractional bits get a longer series."""
    return name if bits <= _COARSE_BITS else f"{name}_fine"

"""Smooth functions as short Fourier series, from one opening.

An angle that is opened under a mask wraps as the ring does. The dealer shares the sines and cosines
of the mask's multiples, and those of the secret angle are then public combinations of them.
"""

import math
from functools import cache

import numpy as np

from mpcpack.protocols.curves import WEIGHT_BITS, curves
from mpcpack.protocols.with_dealer import loops
from mpcpack.protocols.with_dealer.dealer import Corrections, Dealer, chunks, recipe
from mpcpack.protocols.with_dealer.party import MaskHolder

_CHUNK = 1 << 11


@cache
def _weights(name: str, factor: float) -> tuple[int, np.ndarray]:
    curve = curves()[name]
    weights = np.round(np.array(curve.weights) * factor).astype(np.int64)
    return round(curve.constant * factor) << loops.WAVE_BITS, weights


@recipe
def deal_harmonics(dealer: Dealer, count: int, terms: int) -> Corrections:
    masks = dealer.random(count)
    for chunk in chunks(count, _CHUNK):
        shares = dealer.others((terms, 2, len(masks[chunk])))
        loops.add_harmonics(masks[chunk], loops.angle_tables(), shares)
        yield shares


def series(
    party: MaskHolder, name: str, x: np.ndarray, bits: int, result_bits: int, factor: float = 1
) -> np.ndarray:
    """A curve times `factor`, at an x with `bits` fractional bits. Noise outside its interval."""
    mantissa, exponent = math.frexp(factor)
    constant, weights = _weights(name, round(mantissa, 9))  # rounded, so that all hosts agree
    total = np.full(x.size, constant if party.is_first else 0)
    if party.ask("harmonics", x.size, len(weights)):
        masked = party.random(x.size)
        masked += x.reshape(-1) * round(2.0 ** (64 - bits) / curves()[name].period)
        [opened] = party.open(masked)
        for chunk in chunks(x.size, _CHUNK):
            shares = party.dealt((len(weights), 2, len(opened[chunk])))
            loops.add_waves(opened[chunk], loops.angle_tables(), weights, shares, total[chunk])
    shift = WEIGHT_BITS + loops.WAVE_BITS - exponent - result_bits
    return party.shift(total.reshape(x.shape), shift)

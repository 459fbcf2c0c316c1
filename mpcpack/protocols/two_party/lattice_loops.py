"""Polynomials modulo X^DEGREE + 1 and MODULUS. `_lattice.c` gives the same bits faster.

Residues are int64 [..., prime, coefficient]. Fractions are uint64 [..., 2], low word first, and
stand for their value over 2^128, modulo 1.
"""

import math
from functools import cache

import numpy as np

from mpcpack.protocols.ring import c_module

# The Homomorphic Encryption Standard (2018, table 1) allows a modulus of 218 bits at this degree,
# for 128-bit security with a ternary secret. These are the largest primes with a transform: 215.
DEGREE, PRIME_BITS = 8192, 43
PRIMES = [2**PRIME_BITS - 2 * DEGREE * steps + 1 for steps in (10, 14, 22, 38, 65)]
MODULUS = math.prod(PRIMES)
MODULI = np.array(PRIMES)[:, None]
POWERS = np.array([[2**exponent % p for exponent in range(160)] for p in PRIMES])
RUN = 32  # a polynomial in a power of X that is a multiple of this needs only a short transform
MOST_TERMS = 32  # in one call of `add_products`

compiled = c_module(f"{__package__}._lattice")


def _times(x: np.ndarray, y: np.ndarray, moduli: np.ndarray = MODULI) -> np.ndarray:
    """A float finds the quotient to within one, and the integers' overflows cancel."""
    return (x * y - (x * (y / moduli)).astype(np.int64) * moduli) % moduli


@cache
def _roots(back: bool) -> np.ndarray:
    """The powers of a root of X^DEGREE + 1, with their exponents' bits reversed."""
    roots = np.ones((len(PRIMES), 1), np.int64)
    bases = [next(g for g in range(2, p) if pow(g, p // 2, p) != 1) for p in PRIMES]
    while (size := roots.shape[1]) < DEGREE:
        pairs = zip(bases, PRIMES, strict=True)
        step = np.array([[pow(g, p // (4 * size) * (-1 if back else 1), p)] for g, p in pairs])
        roots = np.hstack([roots, _times(roots, step)])
    return roots.astype(np.float64)


def transform(values: np.ndarray, back: bool = False) -> np.ndarray:
    """In place. Fewer coefficients are those of a polynomial in a power of X."""
    size = values.shape[-1]
    if compiled:
        compiled.transform(MODULI, _roots(back), values, size, back)
        return values
    for blocks in 2 ** np.arange(size.bit_length() - 1)[:: -1 if back else 1]:
        a, b = np.moveaxis(values.reshape(-1, len(PRIMES), blocks, 2, size // blocks // 2), 3, 0)
        roots, moduli = _roots(back)[:, blocks : 2 * blocks, None].astype(np.int64), MODULI[:, None]
        turned = b if back else _times(b, roots, moduli)
        a[:], b[:] = a + turned, _times(a - b, roots, moduli) if back else a - turned
        if back:
            a %= moduli
    values[:] = _times(values, (1 - MODULI) // size) if back else values % MODULI
    return values


def add_products(sums: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """sums[j, part] += left[term, part] right[term, j], all transformed; `right` may be short."""
    if compiled:
        compiled.add_products(MODULI, left, right, sums, len(left), right.shape[-1])
        return sums
    for term, j in np.ndindex(right.shape[:2]):
        sums[j] += _times(left[term], right[term, j].repeat(DEGREE // right.shape[-1], -1))
    return np.remainder(sums, MODULI, out=sums)


def _words(numbers: np.ndarray | list[int], count: int) -> np.ndarray:
    words = [np.array(numbers, object) >> 64 * place & 2**64 - 1 for place in range(count)]
    return np.stack(words, -1).astype(np.uint64)


@cache
def _residue_weights() -> tuple[np.ndarray, np.ndarray]:
    weights = [-pow(2, PRIME_BITS * j - 128, p) for p in PRIMES for j in range(3)]
    return _words([MODULUS], 2), np.array(weights, float)


@cache
def _fraction_weights(shift: int) -> tuple[np.ndarray, np.ndarray]:
    weights = [(pow(MODULUS // p, -1, p) << 192 + shift) // p for p in PRIMES]
    return np.array(weights, object)[:, None], _words(weights, 3)


def to_residues(fractions: np.ndarray) -> np.ndarray:
    """MODULUS times each, rounded down."""
    if not compiled:
        low, high = np.moveaxis(fractions[..., None, :, :].astype(object), -1, 0)
        return (((high << 64 | low) * MODULUS >> 128) % MODULI).astype(np.int64, order="C")
    size = fractions.shape[-2]
    residues = np.empty((*fractions.shape[:-2], len(PRIMES), size), np.int64)
    compiled.to_residues(
        MODULI, *_residue_weights(), np.ascontiguousarray(fractions), residues, size
    )
    return residues


def to_fractions(residues: np.ndarray, shift: int = 0) -> np.ndarray:
    """2^shift times each over MODULUS, to within 2^-127. A residue may be above minus its prime."""
    weights, words = _fraction_weights(shift)
    if not compiled:
        return _words(((residues + MODULI).astype(object) * weights).sum(-2) >> 64, 2)
    size = residues.shape[-1]
    fractions = np.empty((*residues.shape[:-2], size, 2), np.uint64)
    compiled.to_fractions(MODULI, words, np.ascontiguousarray(residues), fractions, size)
    return fractions


def _moved(words: np.ndarray, shift: int) -> np.ndarray:
    return words >> np.uint64(-shift) if shift < 0 else words << np.uint64(shift)


def shifted(fractions: np.ndarray, shift: int) -> np.ndarray:
    """Times 2^shift, less the bits that leave at either end."""
    source, result = int(shift < 0), _moved(fractions, shift)
    result[..., 1 - source] |= _moved(fractions[..., source], shift + (64 if source else -64))
    return result


def added(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    result = x + y
    result[..., 1] += result[..., 0] < x[..., 0]
    return result

"""BFV encryption of fractions of `bits` bits: c0 + c1 s = MODULUS * fraction + noise.

The key's owner sends ciphertexts. The peer multiplies them by polynomials that it knows, and
sends back replies, from which the owner learns nothing but a share of some of the coefficients.
"""

import numpy as np

from mpcpack.compat.keystreams import KEY_BYTES, Keystream
from mpcpack.protocols.two_party import lattice_loops as loops
from mpcpack.protocols.two_party.lattice_loops import DEGREE, MODULI, PRIME_BITS, PRIMES

SHAPE = (len(PRIMES), DEGREE)
CIPHERTEXT_BYTES = len(PRIMES) * DEGREE * PRIME_BITS // 8 + KEY_BYTES  # c0, and the seed of c1
# An error is 48 coins less 24. Its deviation is 3.46, where the standard asks for 3.2.
LARGEST_ERROR = 24
# The flood is 2^64 times as wide as any noise, so a coefficient shows at most 2^-64 of it.
FLOOD_MARGIN = 64
# Bits that a reply has below the message's last. In units of that, cutting c0 costs under 1/8,
# cutting c1 under DEGREE / 2^15 = 1/4, and the flood 1/16: decryption cannot fail.
_GUARD_BITS = (3, 15)
_ONES = np.unpackbits(np.arange(2**16, dtype=np.uint16).view(np.uint8)).reshape(-1, 16).sum(1, "i1")


def flood_bits(bits: int) -> int:
    return loops.MODULUS.bit_length() - bits - 3


def largest_factor_bits(bits: int, terms: int) -> int:
    """For a reply to be a sum of products by so many coefficients, whatever errors were drawn."""
    of_zero = 2 * DEGREE * LARGEST_ERROR + 2
    room = 2 ** (flood_bits(bits) - FLOOD_MARGIN) - of_zero
    return min(64, (room // (terms * (LARGEST_ERROR + 1))).bit_length() - 1)


def reply_widths(bits: int) -> list[int]:
    """The bytes of a coefficient of c0, and of one of c1."""
    return [-(-(bits + guard) // 8) for guard in _GUARD_BITS]


def _error(stream: Keystream) -> np.ndarray:
    first, second, third = _ONES.take(stream.fill(np.empty((3, DEGREE), np.uint16)))
    return (first + second + third - LARGEST_ERROR).astype(np.int64)


def _ternary(stream: Keystream) -> np.ndarray:
    words = stream.draw(DEGREE)
    return loops.transform(np.tile(words - words // 3 * 3 - 1, (1, 1, len(PRIMES), 1)))


def _uniform(seed: np.ndarray, residues: np.ndarray) -> None:
    stream = Keystream(seed.tobytes(), "lattice")
    np.bitwise_and(stream.fill(residues), 2**PRIME_BITS - 1, out=residues)
    while (over := residues >= MODULI).any():
        residues[over] = stream.draw(int(over.sum())) & 2**PRIME_BITS - 1


def _fields(ciphertext: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """For each eighth of c0, the words that hold it, and at which bit."""
    count, starts = len(PRIMES) * DEGREE // 8, range(0, 8 * PRIME_BITS, PRIME_BITS)
    return [(np.ndarray(count, "<i8", ciphertext, at // 8, PRIME_BITS), at % 8) for at in starts]


def expanded(ciphertexts: np.ndarray) -> np.ndarray:
    """From bytes to [ciphertext, c0 or c1, prime, coefficient], transformed."""
    result = np.empty((len(ciphertexts), 2, *SHAPE), np.int64)
    for ciphertext, (c0, c1) in zip(ciphertexts, result, strict=True):
        for (words, shift), eighth in zip(_fields(ciphertext), c0.reshape(8, -1), strict=True):
            np.bitwise_and(words >> shift, 2**PRIME_BITS - 1, out=eighth)
        _uniform(ciphertext[-KEY_BYTES:], c1)
    return result


class SecretKey:
    def __init__(self, stream: Keystream) -> None:
        self._stream, self._secret = stream, _ternary(stream)

    def encrypt(self, fractions: np.ndarray) -> np.ndarray:
        """The bytes of a ciphertext, whose first coefficients these are."""
        ciphertext = np.zeros(CIPHERTEXT_BYTES, np.uint8)
        c0, c1 = np.tile(_error(self._stream), (len(PRIMES), 1)), np.empty(SHAPE, np.int64)
        c0[:, : len(fractions)] += loops.to_residues(fractions)
        _uniform(self._stream.fill(ciphertext[-KEY_BYTES:]), c1)
        loops.add_products(loops.transform(c0)[None, None], self._secret, -c1[None, None])
        for (words, shift), eighth in zip(_fields(ciphertext), c0.reshape(8, -1), strict=True):
            words |= eighth << shift
        return ciphertext

    def phase(self, reply: np.ndarray, places: np.ndarray, bits: int) -> np.ndarray:
        """c0 + c1 s at these places, which is all that a reply tells the owner."""
        first, second = reply_widths(bits)
        c0, c1 = np.zeros((len(places), 16), np.uint8), np.zeros((DEGREE, 16), np.uint8)
        c0[:, -first:] = reply[: -second * DEGREE].reshape(-1, first)
        c1[:, -second:] = reply[-second * DEGREE :].reshape(-1, second)
        factor = loops.transform(loops.to_residues(c1.view("<u8")))[None, None]
        product = loops.add_products(np.zeros_like(factor), self._secret, factor)[0, 0]
        fractions = loops.to_fractions(loops.transform(product, back=True)[:, places])
        return loops.added(c0.view("<u8"), fractions)

    def decrypt(self, reply: np.ndarray, places: np.ndarray, bits: int) -> np.ndarray:
        half = loops.shifted(np.array([[1, 0]], np.uint64), 127 - bits)
        return _cut(loops.added(self.phase(reply, places, bits), half), bits)


def _cut(fractions: np.ndarray, bits: int) -> np.ndarray:
    return loops.shifted(loops.shifted(fractions, bits - 128), 128 - bits)


class PublicKey:
    """The peer's: an encryption of zero. `stream` is this party's own."""

    def __init__(self, ciphertext: np.ndarray, stream: Keystream) -> None:
        self._zero, self._stream = expanded(ciphertext[None]), stream

    def reply(
        self, product: np.ndarray, places: np.ndarray, bits: int, shift: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The bytes that give the peer a share of 2^shift times the product, and the own share."""
        c0, c1 = self._with_fresh_zero(product)
        mask = self._mask(len(places), bits)
        c0 = (c0[:, places] + self._flood(len(places), bits) - loops.to_residues(mask)) % MODULI
        parts = zip((c0, c1), reply_widths(bits - shift), strict=True)
        tops = [loops.to_fractions(c, shift).view(np.uint8)[:, -width:] for c, width in parts]
        return np.concatenate(tops, axis=None), loops.shifted(mask, shift)

    def _with_fresh_zero(self, product: np.ndarray) -> np.ndarray:
        """Without it, c1 is a known polynomial times this party's. The flood is c0's error."""
        loops.add_products(product[None], self._zero, _ternary(self._stream))
        loops.transform(product, back=True)[1] += _error(self._stream)
        return product

    def _flood(self, count: int, bits: int) -> np.ndarray:
        """Uniform around zero. Without it, the noise is a known error times this party's factor."""
        width = flood_bits(bits)
        digits = self._stream.fill(np.empty((-(-width // 16), count), np.uint16))
        digits[-1] >>= -width % 16
        return loops.POWERS[:, :width:16] @ digits - loops.POWERS[:, width - 1, None]

    def _mask(self, count: int, bits: int) -> np.ndarray:
        return _cut(self._stream.draw((count, 2)).view(np.uint64), bits)

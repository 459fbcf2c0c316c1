"""Tells the parties whether they hold the same digest, and nothing else about each other's.

Each maps its digest to a point P of Curve25519, and sends aP for a fresh secret a. It multiplies
the bQ that it receives by a, and sends a hash of that. The two products agree only if P is Q. Under
the Diffie-Hellman assumption aP looks random whatever P is, so no guess can be tried against it.
This is the core of the password exchanges SPEKE and CPace.
"""

import hashlib
from collections.abc import Callable

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

_PRIME, _A = 2**255 - 19, 486662

Swap = Callable[[dict[int, bytes]], dict[int, bytes]]


def point_of(digest: bytes) -> int:
    """Elligator 2. A plain hash lands on the curve or on its twist, and blinding shows which."""
    seed = int.from_bytes(hashlib.sha512(digest).digest())
    u = -_A * pow(1 + 2 * seed * seed, -1, _PRIME) % _PRIME
    is_on_curve = pow(u * (u * u + _A * u + 1), _PRIME // 2, _PRIME) == 1
    return u if is_on_curve else (-u - _A) % _PRIME


def all_equal(digest: bytes, rank: int, peers: list[int], swap: Swap) -> bool:
    """`swap` sends each peer its 32 bytes, and returns theirs."""
    secret = X25519PrivateKey.generate()

    def times_secret(point: bytes) -> bytes:
        return secret.exchange(X25519PublicKey.from_public_bytes(point))

    def tag(peer: int, sender: int) -> bytes:
        return hashlib.blake2s(bytes([sender]), key=products[peer]).digest()

    blinded = times_secret(point_of(digest).to_bytes(32, "little"))
    products = {peer: times_secret(b) for peer, b in swap(dict.fromkeys(peers, blinded)).items()}
    tags = swap({peer: tag(peer, rank) for peer in peers})
    return all(tags[peer] == tag(peer, peer) for peer in peers)

"""The first oblivious transfers, from Diffie-Hellman on X25519.

The chooser sends two public keys for each transfer, and knows the private key of only one.
"""

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from mpcpack.compat.keystreams import derive
from mpcpack.protocols.two_party.link import Link

PRIME, CURVE_A = 2**255 - 19, 486662


def _private_key(link: Link) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(link.random(4).tobytes())


def _is_on_curve(u: int) -> bool:
    """Half of all coordinates lie on the twist, where no real public key does."""
    return pow(u**3 + CURVE_A * u**2 + u, (PRIME - 1) // 2, PRIME) == 1


def _point_of_unknown_logarithm(link: Link) -> X25519PublicKey:
    while not _is_on_curve(u := int.from_bytes(link.random(4).tobytes(), "little") % PRIME):
        pass
    return X25519PublicKey.from_public_bytes(u.to_bytes(32, "little"))


def transfer_keys(link: Link, choices: np.ndarray) -> tuple[list[bytes], list[bytes]]:
    """The two keys of each transfer that this party offers, and the one of each that it chose."""
    own, unknown = _private_key(link), _point_of_unknown_logarithm(link)
    secrets = [_private_key(link) for _ in choices]
    points = [own.public_key().public_bytes_raw()]
    for secret, choice in zip(secrets, choices, strict=True):
        # X25519's scalars are multiples of 8, so a decoy lies in the real keys' subgroup.
        real, decoy = secret.public_key().public_bytes_raw(), _private_key(link).exchange(unknown)
        points += [decoy, real] if choice else [real, decoy]
    received = link.exchange(np.array(list(map(bytearray, points))), setup=True)
    theirs, *pairs = (X25519PublicKey.from_public_bytes(point.tobytes()) for point in received)
    offered = [derive(own.exchange(point), f"key {index}") for index, point in enumerate(pairs)]
    chosen = [
        derive(secret.exchange(theirs), f"key {2 * index + int(choice)}")
        for index, (secret, choice) in enumerate(zip(secrets, choices, strict=True))
    ]
    return offered, chosen

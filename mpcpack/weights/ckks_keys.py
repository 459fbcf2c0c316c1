"""A CKKS key, and all that touches TenSEAL."""

import hashlib
import re
from typing import Any

import numpy as np

from mpcpack.errors import PackError

# 128-bit security by the HomomorphicEncryption.org tables, and room to average twice.
_DEGREE = 8192
_MODULI_BITS = [60, 40, 40, 60]
_SCALE = 2.0**40
_FINGERPRINT_WORDS = 64
_SEAL_HEADER = re.compile(rb"\x5e\xa1\x10(.)(.)", re.DOTALL)  # then its major and minor version


def _tenseal() -> Any:
    try:
        import tenseal
        import tenseal.sealapi  # registers the types that a context's accessors return
    except ImportError as error:
        raise ImportError("Ckks needs TenSEAL. Run: pip install 'mpcpack[ckks]'") from error
    return tenseal


def _refuse_other_version(serialized: bytes, what: str, error: Exception) -> None:
    if "version" in str(error) and (header := _SEAL_HEADER.search(serialized[:64])):
        tenseal = _tenseal()
        own = tenseal.sealapi.Serialization.SEALHeader()
        raise PackError(
            f"{what} was made with SEAL {ord(header[1])}.{ord(header[2])}, and TenSEAL "
            f"{tenseal.__version__} here has SEAL {own.version_major}.{own.version_minor}. "
            "Install the same TenSEAL as the sender has."
        ) from error


class Key:
    """A TenSEAL context, and what the codec needs to know about it."""

    def __init__(self, source: Any) -> None:
        tenseal = _tenseal()
        # One thread: TenSEAL would start a pool for each context, and these operations use none.
        if source is None:
            context = tenseal.context(
                tenseal.SCHEME_TYPE.CKKS, _DEGREE, coeff_mod_bit_sizes=_MODULI_BITS, n_threads=1
            )
            context.global_scale = _SCALE
        elif isinstance(source, tenseal.Context):
            context = source
        elif isinstance(source, bytes | bytearray | memoryview):
            try:
                context = tenseal.context_from(bytes(source), n_threads=1)
            except (ValueError, RuntimeError) as error:
                _refuse_other_version(bytes(source), "The key", error)
                raise PackError(
                    "The key is damaged, or is not the secret_key or public_key of a Ckks."
                ) from error
        else:
            raise TypeError(
                "A CKKS key is a Ckks, its secret_key or public_key, or a tenseal.Context, not "
                f"{type(source).__name__}. A mask goes by name: Ckks(mask=...)."
            )
        self.context = context
        lowest = context.seal_context().data.last_context_data()
        try:
            scale = context.global_scale
        except ValueError:
            scale = None
        if lowest.parms().scheme().name != "CKKS" or not scale or not context.has_public_key():
            raise ValueError("Ckks needs a CKKS context with a public key and a global_scale.")
        self.slots = lowest.parms().poly_modulus_degree() // 2
        # Larger values would wrap around, without an error, once averaging has used up the levels.
        self.largest = 2.0 ** (lowest.total_coeff_modulus_bit_count() - 2) / scale
        public = context.public_key().data.data()
        words = [public[index] for index in range(_FINGERPRINT_WORDS)]
        self.fingerprint = hashlib.sha256(np.array(words, "<u8").tobytes()).hexdigest()[:16]

    def serialize(self, *, secret: bool) -> bytes:
        return bytes(
            self.context.serialize(
                save_secret_key=secret, save_galois_keys=False, save_relin_keys=False
            )
        )

    def encrypt(self, values: list[float]) -> bytes:
        return bytes(_tenseal().ckks_vector(self.context, values).serialize())

    def vector(self, ciphertext: bytes) -> Any:
        try:
            vector = _tenseal().ckks_vector_from(self.context, ciphertext)
        except RuntimeError as error:
            _refuse_other_version(ciphertext, "A ciphertext", error)
            raise
        # TenSEAL would read as many values as the ciphertext claims.
        if not 0 < vector.size() <= self.slots or len(vector.ciphertext()) != 1:
            raise ValueError("a ciphertext claims an impossible size")
        return vector

    def for_averaging(self) -> "Key":
        """A copy that rescales and matches levels, whatever the user's own context is set to."""
        key = Key(self.serialize(secret=False))
        key.context.auto_rescale = key.context.auto_mod_switch = True
        return key

    def times(self, ciphertext: bytes, weight: float) -> Any:
        """The product, or None where it is zero, which SEAL refuses."""
        vector = self.vector(ciphertext)
        (inner,) = vector.ciphertext()
        level = self.context.seal_context().data.get_context_data(inner.parms_id())
        *remaining, dropped = (modulus.value() for modulus in level.parms().coeff_modulus())
        room = 2.0 ** level.total_coeff_modulus_bit_count()
        if not remaining or inner.scale * self.context.global_scale >= room:
            raise PackError(
                "The key leaves no room to average these ciphertexts: each average uses up a "
                "middle modulus, and needs room for the square of the scale. Decrypt and encrypt "
                "them again, average all the parties at once, or use more or larger moduli."
            )
        # Rescaling divides by the last modulus, and TenSEAL takes that for the scale.
        return vector * (weight * dropped / inner.scale) if weight * dropped > 1 else None

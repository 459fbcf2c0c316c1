"""Homomorphic encryption of weights, with TenSEAL's CKKS."""

import copy
import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from mpcpack.errors import PackError
from mpcpack.packing.container import element_count
from mpcpack.weights.batches import as_tensors
from mpcpack.weights.chain import Receiver
from mpcpack.weights.codec import Codec
from mpcpack.weights.tree import FLOATS, Tree, dtype_name

# 128-bit security by the HomomorphicEncryption.org tables, and room to average twice.
_DEGREE = 8192
_MODULI_BITS = [60, 40, 40, 60]
_SCALE = 2.0**40
_FINGERPRINT_WORDS = 64


def _tenseal() -> Any:
    try:
        import tenseal
        import tenseal.sealapi  # registers the types that a context's accessors return
    except ImportError as error:
        raise ImportError("Ckks needs TenSEAL. Run: pip install 'mpcpack[ckks]'") from error
    return tenseal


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

    def vector(self, ciphertext: bytes) -> Any:
        vector = _tenseal().ckks_vector_from(self.context, ciphertext)
        # TenSEAL would read as many values as the ciphertext claims.
        if not 0 < vector.size() <= self.slots or len(vector.ciphertext()) != 1:
            raise ValueError("a ciphertext claims an impossible size")
        return vector


class Ckks(Codec):
    """Encrypts weights so that `average` can still combine them without the secret key.

    `key` is another Ckks's `public_key` or `secret_key`, or a TenSEAL context. Without one, a new
    key pair is made. `mask` chooses what to encrypt, and the rest travels in the clear: a list of
    names, a dict from names to boolean tensors, or one boolean tensor for a lone tensor.
    """

    _stage = "ckks"

    def __init__(self, key: Any = None, mask: Any = None) -> None:
        if mask is not None and not isinstance(mask, Collection | torch.Tensor):
            raise TypeError(
                "mask must be a list of names, a dict from names to boolean tensors or one "
                f"boolean tensor, not {type(mask).__name__}."
            )
        self._key: Key = key._key if isinstance(key, Ckks) else Key(key)
        self.mask = mask

    def __repr__(self) -> str:
        return f"Ckks({'public' if self._key.context.is_public() else 'secret'} key)"

    @property
    def public_key(self) -> bytes:
        """The public context: enough to encrypt and to average, not to decrypt."""
        return self._key.serialize(secret=False)

    @property
    def secret_key(self) -> bytes:
        """The whole context, which decrypts."""
        if self._key.context.is_public():
            raise AttributeError("This Ckks has only a public key.")
        return self._key.serialize(secret=True)

    def __reduce__(self) -> tuple[Any, ...]:
        # A codec that is pickled, or passed to a party, must not take the secret along unasked.
        return type(self), (self.public_key, self.mask)

    def __copy__(self) -> "Ckks":
        return type(self)(self, self.mask)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ckks":
        return type(self)(self, copy.deepcopy(self.mask, memo))

    def _encode(self, tree: Tree) -> tuple[Tree, Any]:
        layouts, secrets = {}, []
        for index, mask in self._masks(tree).items():
            tensor = tree.tensors[index]
            secret = tensor[mask].double()
            if not (secret.abs() <= self._key.largest).all():
                raise ValueError(
                    f"Ckks needs finite values of at most {self._key.largest:g} in size, which "
                    f"{tree.places[index]} exceeds. Scale it down, or leave it out of the mask."
                )
            secrets.append(secret)
            bits = None if mask.all() else np.packbits(mask.reshape(-1).numpy()).tobytes()
            layouts[index] = (dtype_name(tensor), list(tensor.shape), bits)
            tree.tensors[index] = tensor[~mask]
        # Tensors share ciphertexts, since each one costs the same however few slots it fills.
        ciphertexts = [
            _tenseal().ckks_vector(self._key.context, part.tolist()).serialize()
            for part in torch.cat(secrets).split(self._key.slots)
            if len(part)
        ]
        return tree, {"key": self._key.fingerprint, "layouts": layouts, "ciphertexts": ciphertexts}

    def _masks(self, tree: Tree) -> dict[int, torch.Tensor]:
        weights = tree.weights_to_protect("Ckks")
        mask = as_tensors(self.mask)
        chosen: dict[int, Any]
        if mask is None:
            chosen = dict.fromkeys(weights, True)
        elif isinstance(mask, torch.Tensor):
            if len(weights) > 1:
                raise ValueError("The data holds several tensors; give a dict of masks by name.")
            chosen = {weights[0]: mask}
        else:
            names = [mask] if isinstance(mask, str) else mask
            by_name = mask if isinstance(mask, Mapping) else dict.fromkeys(names, True)
            positions = {place.name: index for index, place in enumerate(tree.places)}
            chosen = {
                _find(positions, str(name)): part
                for name, part in by_name.items()
                # A mask made from a state dict names this counter, which a packed model drops.
                if not str(name).endswith("num_batches_tracked")
            }
        masks = {
            index: _as_mask(chosen[index], tree, index) for index in weights if index in chosen
        }
        if not masks:
            raise ValueError("The mask names no floating-point tensor, so nothing would be secret.")
        # Tied weights are one tensor under two names, and what either name hides must stay hidden.
        memory = {index: _memory_of(tree.tensors[index]) for index in weights}
        hidden: dict[object, torch.Tensor] = {}
        for index, mask in masks.items():
            hidden[memory[index]] = mask | hidden.get(memory[index], False)
        return {index: hidden[memory[index]] for index in weights if memory[index] in hidden}

    @staticmethod
    def _decode(tree: Tree, notes: Any, receiver: Receiver) -> Tree:
        key = find_key(receiver, notes["key"], secret=True)
        parts = [
            torch.tensor(key.vector(c).decrypt(), dtype=torch.float64) for c in notes["ciphertexts"]
        ]
        secrets = torch.cat([torch.empty(0, dtype=torch.float64), *parts])
        if not (secrets.abs() <= 1.01 * key.largest).all():
            raise PackError(
                "The ciphertexts decrypt to noise: the key is wrong, or they were altered."
            )
        for index, (dtype, shape, bits) in notes["layouts"].items():
            clear, count = tree.tensors[index], element_count(shape)
            if not len(clear) <= count <= len(clear) + len(secrets):
                raise ValueError("the ciphertexts do not match their tensors")
            mask = torch.ones(count, dtype=torch.bool)
            if bits is not None:
                mask = torch.from_numpy(
                    np.unpackbits(np.frombuffer(bits, np.uint8), count=count)
                ).bool()
            secret, secrets = secrets[: count - len(clear)], secrets[count - len(clear) :]
            tensor = torch.empty(count, dtype=FLOATS[dtype])
            tensor[mask], tensor[~mask] = secret.to(tensor.dtype), clear.to(tensor.dtype)
            tree.tensors[index] = tensor.view(shape)
        if len(secrets):
            raise ValueError("the ciphertexts hold more values than their tensors")
        return tree


def _memory_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _find(positions: dict[str, int], name: str) -> int:
    # CrypTen's name for a converted parameter is torch's with ".data" added.
    for candidate in (name, f"{name}.data"):
        if candidate in positions:
            return positions[candidate]
    shown = ", ".join(list(positions)[:8]) + (", ..." if len(positions) > 8 else "")
    raise ValueError(f"The mask names {name!r}, which is not among the tensors: {shown}")


def _as_mask(mask: Any, tree: Tree, index: int) -> torch.Tensor:
    mask, shape = torch.as_tensor(mask).cpu(), tree.tensors[index].shape
    if mask.shape not in (shape, ()) or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"The mask for {tree.places[index]} must be True, False or booleans of shape "
            f"{list(shape)}, not {dtype_name(mask)} of shape {list(mask.shape)}."
        )
    return mask.bool().expand(shape)


def find_key(receiver: Receiver, fingerprint: str, *, secret: bool) -> Key:
    """The receiver's key with this fingerprint. CKKS itself decrypts with any key, to noise."""
    sources = [
        source
        for source in receiver.keys
        if isinstance(source, Ckks)
        or not hasattr(source, "decode")
        or isinstance(source, bytes | bytearray)
    ]
    needed = "secret_key" if secret else "public_key"
    if not sources:
        raise PackError(f"These weights are encrypted with CKKS. Pass key=codec.{needed}.")
    try:
        keys = [source._key if isinstance(source, Ckks) else Key(source) for source in sources]
    except TypeError:
        raise PackError(f"Wrong kind of key: pass key=codec.{needed}, which is bytes.") from None
    matching = [key for key in keys if key.fingerprint == fingerprint]
    if not matching:
        raise PackError(
            f"Wrong key: these weights are encrypted for the key {fingerprint!s:.16}, not for "
            f"{keys[0].fingerprint}."
        )
    for key in matching:
        if not secret or key.context.is_private():
            return key
    raise PackError(
        "A public key cannot decrypt, and a Ckks that was pickled or passed to a party keeps "
        "only that. Pass key=codec.secret_key."
    )


def average_notes(notes: list[Any], weights: list[float], receiver: Receiver) -> Any:
    """The notes of the weighted sum of several parties' ciphertexts."""
    key = find_key(receiver, notes[0]["key"], secret=False)
    if any(other["key"] != key.fingerprint for other in notes):
        raise PackError("The parties encrypted with different keys. Give them all one public_key.")
    if any(other["layouts"] != notes[0]["layouts"] for other in notes):
        raise PackError("The parties' masks, shapes or dtypes differ. They must use the same ones.")
    # SEAL refuses a product that is exactly zero, which is what a weight this small encodes to.
    terms = [
        term for term in zip(notes, weights, strict=True) if term[1] * key.context.global_scale > 1
    ]
    sums = []
    for ciphertexts in zip(*(part["ciphertexts"] for part, _ in terms), strict=True):
        vectors = [key.vector(ciphertext) for ciphertext in ciphertexts]
        if any(vector.ciphertext()[0].coeff_modulus_size() < 2 for vector in vectors):
            raise PackError(
                "These ciphertexts have been averaged as often as their key allows. "
                "Decrypt and encrypt them again, or average all the parties at once."
            )
        products = [vector * weight for vector, (_, weight) in zip(vectors, terms, strict=True)]
        sums.append(sum(products[1:], products[0]).serialize())
    return {**notes[0], "ciphertexts": sums}

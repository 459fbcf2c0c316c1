"""Homomorphic encryption of weights, with TenSEAL's CKKS."""

import copy
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from mpcpack.errors import PackError
from mpcpack.packing.container import element_count
from mpcpack.weights.batches import as_tensors
from mpcpack.weights.chain import Receiver
from mpcpack.weights.ckks_keys import Key
from mpcpack.weights.codec import Codec
from mpcpack.weights.roles import names_of, statistics, to_protect
from mpcpack.weights.tree import FLOATS, Tree, dtype_name

_LEAST_SCALE_PER_SLOT = 32  # the noise of one encryption is then about 0.01
_WHOLE = ("bool", "uint8", "int8", "int16", "int32", "int64")
_DTYPES = FLOATS | {name: getattr(torch, name) for name in _WHOLE}


class Ckks(Codec):
    """Encrypts weights so that `average` can still combine them without the secret key.

    `key` is another Ckks's `public_key` or `secret_key`, or a TenSEAL context. Without one, a new
    key pair is made. `mask` chooses what to encrypt, and the rest travels in the clear: a list of
    names, a dict from names to boolean tensors, or one boolean tensor for a lone tensor. Without
    a mask, all is encrypted or refused, but for class labels and what `public` names.
    """

    _stage = "ckks"

    def __init__(self, key: Any = None, mask: Any = None, public: Any = ()) -> None:
        if mask is not None and not isinstance(mask, Collection | torch.Tensor):
            raise TypeError(
                "mask must be a list of names, a dict from names to boolean tensors or one "
                f"boolean tensor, not {type(mask).__name__}."
            )
        self._key: Key = key._key if isinstance(key, Ckks) else Key(key)
        self.mask, self.public = mask, names_of(public)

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
        return type(self), (self.public_key, self.mask, self.public)

    def __copy__(self) -> "Ckks":
        return type(self)(self, self.mask, self.public)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ckks":
        return type(self)(self, copy.deepcopy(self.mask, memo), self.public)

    def _encode(self, tree: Tree) -> Any:
        if self._key.context.global_scale < (least := _LEAST_SCALE_PER_SLOT * self._key.slots):
            raise ValueError(
                "This context's global_scale is so small that CKKS's own noise would drown the "
                f"weights. Make it at least 2**{math.log2(least):.0f}."
            )
        layouts, secrets = {}, []
        for index, mask in self._masks(tree).items():
            tensor = tree.tensors[index]
            secret = tensor[mask].double()
            if not (secret.abs() <= self._key.largest).all():
                raise ValueError(
                    f"Ckks needs finite values of at most {self._key.largest:g} in size, which "
                    f"{tree.places[index]} exceeds. Scale it down, or name it as public."
                )
            secrets.append(secret)
            bits = None if mask.all() else np.packbits(mask.reshape(-1).numpy()).tobytes()
            layouts[index] = (dtype_name(tensor), list(tensor.shape), bits)
            tree.tensors[index] = tensor[~mask]
        # Tensors share ciphertexts, since each one costs the same however few slots it fills.
        ciphertexts = [
            self._key.encrypt(part.tolist())
            for part in torch.cat(secrets).split(self._key.slots)
            if len(part)
        ]
        return {"key": self._key.fingerprint, "layouts": layouts, "ciphertexts": ciphertexts}

    def _masks(self, tree: Tree) -> dict[int, torch.Tensor]:
        mask = as_tensors(self.mask)
        weights = [index for index, each in enumerate(tree.tensors) if dtype_name(each) in _DTYPES]
        chosen: dict[int, Any]
        if mask is None or isinstance(mask, torch.Tensor):
            secret = to_protect(tree, "Ckks", self.public, weights)
            if mask is not None and len(secret) > 1:
                raise ValueError("The data holds several tensors; give a dict of masks by name.")
            chosen = dict.fromkeys(secret, True if mask is None else mask)
        else:
            by_name = mask if isinstance(mask, Mapping) else dict.fromkeys(names_of(mask), True)
            positions = {tree.places[index].name: index for index in weights}
            chosen = {
                _find(positions, str(name)): part
                for name, part in by_name.items()
                # A mask made from a state dict names this counter, which a packed model drops.
                if not str(name).endswith("num_batches_tracked")
            }
        masks = {index: _as_mask(part, tree, index) for index, part in chosen.items()}
        if not masks:
            raise ValueError("The mask names no tensor, so nothing would be secret.")
        # Tied weights are one tensor under two names, and what either name hides must stay hidden.
        memory = [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in tree.tensors]
        hidden: dict[object, torch.Tensor] = {}
        for index, mask in masks.items():
            hidden[memory[index]] = mask | hidden.get(memory[index], False)
        return {index: hidden[memory[index]] for index in weights if memory[index] in hidden}

    @staticmethod
    def _decode(tree: Tree, notes: Any, receiver: Receiver) -> None:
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
            tensor = torch.empty(count, dtype=_DTYPES[dtype])
            secret = secret.round() if dtype in _WHOLE else secret
            tensor[mask], tensor[~mask] = secret.to(tensor.dtype), clear.to(tensor.dtype)
            tree.tensors[index] = tensor.view(shape)
        if len(secrets):
            raise ValueError("the ciphertexts hold more values than their tensors")
        for index, role in statistics(tree).items():
            if role == "var":  # CKKS's error may exceed it
                tree.tensors[index] = tree.tensors[index].clamp(min=0)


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
    key, sums = key.for_averaging(), []
    for ciphertexts in zip(*(part["ciphertexts"] for part in notes), strict=True):
        products = [each for each in map(key.times, ciphertexts, weights) if each is not None]
        sums.append(sum(products[1:], products[0]).serialize())
    return {**notes[0], "ciphertexts": sums}

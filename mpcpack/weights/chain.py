"""Applies and undoes a chain of stages, whose record travels with the data."""

import logging
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from mpcpack.errors import PackError, blaming
from mpcpack.packing.container import check_version
from mpcpack.packing.values import unpack_document
from mpcpack.weights.tree import Tree, from_plain_tensors, size_of, to_plain_tensors

KIND = "encoded"
VERSION_KEY = "codec_chain"
VERSION = 1

MAX_STAGES = 32
_MIN_DECODE_LIMIT = 1 << 30
_MAX_EXPANSION = 64

log = logging.getLogger("mpcpack.weights")

# Each stage's name in packed bytes, and the module and class that undo it.
_DECODERS = {
    "own": ("codec", "OwnStage"),
    "noise": ("privacy", "Noise"),
    "ckks": ("ckks", "Ckks"),
    "bfloat16": ("lossy", "BFloat16"),
    "int8": ("lossy", "Int8"),
    "qsgd": ("lossy", "Qsgd"),
    "zstd": ("lossless", "Zstd"),
}


class Receiver:
    """The decoding side of one chain: its checked record, the keys, and the limit on size."""

    def __init__(self, values: Any, key: Any) -> None:
        with blaming("The chain of codecs"):
            check_version("The chain of codecs", values[VERSION_KEY], VERSION)
            self.stages, self.forms, self._data = values["stages"], values["forms"], values["data"]
            if type(self.stages) is not list or len(self.stages) > MAX_STAGES:
                raise ValueError("it is too long")
            self.names = [name for name, _ in self.stages]
            if unknown := set(self.names) - _DECODERS.keys():
                name = unknown.pop()
                raise PackError(f"These bytes use the unknown codec {name!r:.40}. Upgrade mpcpack.")
        self.keys = list(_flat_keys(key))
        limits = [key.max_bytes for key in self.keys if getattr(key, "_stage", "") == "zstd"]
        default = max(_MIN_DECODE_LIMIT, _MAX_EXPANSION * size_of(values, repeats=False))
        self._max_bytes = next((limit for limit in limits if limit is not None), default)

    def admit(self, size: int) -> None:
        if size > self._max_bytes:
            raise PackError(
                f"These bytes would decode to {size:,} bytes or more, over the limit of "
                f"{self._max_bytes:,}. If that is expected, raise it: pass key=Zstd(max_bytes=...)."
            )

    def undo(self, first: int = 0) -> Tree:
        """The data as it was before the stage with this number."""
        tree = Tree(self._data)
        size = tree.size()
        for name, notes in reversed(self.stages[first:]):
            self.admit(size)
            module, cls = _DECODERS[name]
            decoder = getattr(import_module(f"mpcpack.weights.{module}"), cls)
            with blaming(f"The {name} stage"):
                decoder._decode(tree, notes, self)
            before, size = size, tree.size()
            log.debug("undoing %s: %d -> %d bytes", name, before + size_of(notes), size)
        return tree


def decode(encoded: bytes, *, key: Any = None) -> Any:
    """Undoes any codec's `encode`, from the chain recorded in the bytes.

    `key` is the secret key for `Ckks`. It may also be a codec, or a list of keys and codecs.
    """
    return decode_from_values(unpack_document(encoded, KIND), key=key)


def decode_from_values(values: Any, *, key: Any = None) -> Any:
    receiver = Receiver(values, key)
    with blaming("The list of tensors"):
        return from_plain_tensors(receiver.undo(), receiver.forms)


def encode_stages(stages: list[Any], data: Any) -> dict[str, Any]:
    tree, forms = to_plain_tensors(data)
    records, size = [], tree.size()
    for stage in stages:
        records.append((stage._stage, stage._encode(tree)))
        before, size = size, tree.size() + size_of(records)
        log.info("%r: %d -> %d bytes (%.2fx)", stage, before, size, before / max(size, 1))
    return {VERSION_KEY: VERSION, "stages": records, "forms": forms, "data": tree.build()}


def _flat_keys(key: Any) -> Iterator[Any]:
    parts = key if isinstance(key, list | tuple) else getattr(key, "_members", None)
    if parts is not None:
        for part in parts:
            yield from _flat_keys(part)
    elif key is not None:
        yield key

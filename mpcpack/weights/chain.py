"""Applies and undoes a chain of stages, whose record travels with the data."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from mpcpack.errors import PackError
from mpcpack.packing import unpack_document
from mpcpack.packing.container import blaming_the_bytes, check_version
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


@dataclass(frozen=True)
class Receiver:
    """What the decoding side brings."""

    keys: list[Any]
    max_bytes: int

    def admit(self, size: int) -> None:
        if size > self.max_bytes:
            raise PackError(
                f"These bytes would decode to {size:,} bytes or more, over the limit of "
                f"{self.max_bytes:,}. If that is expected, raise it: pass key=Zstd(max_bytes=...)."
            )


def decode(encoded: bytes, *, key: Any = None) -> Any:
    """Undoes any codec's `encode`, from the chain recorded in the bytes.

    `key` is the secret key for `Ckks`. It may also be a codec, or a list of keys and codecs.
    """
    return decode_from_values(unpack_document(encoded, KIND), key=key)


def decode_from_values(values: Any, *, key: Any = None) -> Any:
    check_chain(values)
    tree = undo(Tree(values["data"]), values["stages"], receiver_for(values, key))
    with blaming_the_bytes("Cannot decode the list of tensors"):
        return from_plain_tensors(tree, values["forms"])


def encode_stages(stages: list[Any], data: Any) -> dict[str, Any]:
    tree, forms = to_plain_tensors(data)
    tree, records = apply(tree, stages)
    return {VERSION_KEY: VERSION, "stages": records, "forms": forms, "data": tree.build()}


def apply(tree: Tree, stages: list[Any]) -> tuple[Tree, list[tuple[str, Any]]]:
    records: list[tuple[str, Any]] = []
    size = tree.size()
    for stage in stages:
        tree, notes = stage._encode(tree)
        records.append((stage._stage, notes))
        before, size = size, tree.size() + size_of(records)
        log.info("%r: %d -> %d bytes (%.2fx)", stage, before, size, before / max(size, 1))
    return tree, records


def undo(tree: Tree, records: list[tuple[str, Any]], receiver: Receiver) -> Tree:
    size = tree.size()
    for name, notes in reversed(records):
        receiver.admit(size)
        module, cls = _DECODERS[name]
        decoder = getattr(import_module(f"mpcpack.weights.{module}"), cls)
        with blaming_the_bytes(f"Cannot decode the {name} stage"):
            tree = decoder._decode(tree, notes, receiver)
        before, size = size, tree.size()
        log.debug("undoing %s: %d -> %d bytes", name, before + size_of(notes), size)
    return tree


def check_chain(values: Any) -> None:
    with blaming_the_bytes("Cannot decode the chain of codecs"):
        check_version("The chain of codecs", values[VERSION_KEY], VERSION)
        stages = values["stages"]
        if type(stages) is not list or len(stages) > MAX_STAGES or {"data", "forms"} - set(values):
            raise ValueError("it is incomplete or too long")
        for name, _ in stages:
            if name not in _DECODERS:
                raise PackError(f"These bytes use the unknown codec {name!r:.40}. Upgrade mpcpack.")


def receiver_for(values: Any, key: Any) -> Receiver:
    keys = list(_flat_keys(key))
    limits = [key.max_bytes for key in keys if getattr(key, "_stage", "") == "zstd"]
    default = max(_MIN_DECODE_LIMIT, _MAX_EXPANSION * size_of(values, repeats=False))
    return Receiver(keys, next((limit for limit in limits if limit is not None), default))


def _flat_keys(key: Any) -> Iterator[Any]:
    parts = key if isinstance(key, list | tuple) else getattr(key, "_members", None)
    if parts is not None:
        for part in parts:
            yield from _flat_keys(part)
    elif key is not None:
        yield key

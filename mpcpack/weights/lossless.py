"""Zstandard on byte planes.

A float's exponent is predictable and its low bits are noise. Compressed side by side they
spoil each other's statistics, so each byte of the element goes to a plane of its own.
"""

from typing import Any

import numpy as np
import torch
import zstandard

from mpcpack.packing.container import element_count
from mpcpack.packing.tensors import DTYPES, bytes_of
from mpcpack.weights.chain import Receiver
from mpcpack.weights.codec import Codec, whole_number
from mpcpack.weights.tree import Tree, dtype_name

_BLOCK_ELEMENTS = 1 << 20
_MIN_BYTES = 256
# In these the exponent fills exactly one byte once the sign has been rotated to the other end.
_ROTATED = ("float32", "bfloat16")


class Zstd(Codec):
    """Lossless compression.

    `max_bytes` bounds the size that this codec's `decode` will decompress to. By default that is
    1 GiB or 64 times the encoded size, whichever is more.
    """

    _stage = "zstd"

    def __init__(self, level: int = 1, *, max_bytes: int | None = None) -> None:
        self.level = whole_number("level", level, 1, zstandard.MAX_COMPRESSION_LEVEL)
        self.max_bytes = None if max_bytes is None else whole_number("max_bytes", max_bytes, 0)

    def __repr__(self) -> str:
        return f"Zstd(level={self.level})"

    def _encode(self, tree: Tree) -> Any:
        compressor = _compressor(self.level)
        notes = {}
        for index, tensor in enumerate(tree.tensors):
            if tensor.nbytes < _MIN_BYTES:
                continue
            frames = [
                compressor.compress(plane.data)
                for block in _blocks(tensor)
                for plane in _split(block, dtype_name(tensor))
            ]
            if sum(map(len, frames)) < tensor.nbytes:
                notes[index] = (dtype_name(tensor), list(tensor.shape), list(map(len, frames)))
                tree.tensors[index] = torch.frombuffer(bytearray().join(frames), dtype=torch.uint8)
        return notes

    @staticmethod
    def _decode(tree: Tree, notes: Any, receiver: Receiver) -> None:
        sizes = (DTYPES[kind].itemsize * element_count(dims) for kind, dims, _ in notes.values())
        receiver.admit(sum(sizes))
        decompressor = zstandard.ZstdDecompressor()
        for index, (dtype, shape, lengths) in notes.items():
            frames = iter(tree.tensors[index].split(lengths))
            tensor = torch.empty(shape, dtype=DTYPES[dtype], device="cpu")
            for block in _blocks(tensor):
                for plane in block.T:
                    frame = next(frames).numpy().data
                    # The decompressor allocates whatever size a frame claims.
                    if zstandard.frame_content_size(frame) != len(plane):
                        raise ValueError("a frame's size does not match its tensor")
                    plane[:] = np.frombuffer(decompressor.decompress(frame), np.uint8)
                if dtype in _ROTATED:
                    words = _words(block)
                    words[:] = _rotate_left(words, 8 * words.itemsize - 1)
            tree.tensors[index] = tensor


def _compressor(level: int) -> zstandard.ZstdCompressor:
    # Short matches among exponents are chance, and cost more than the entropy coder would.
    options = {"min_match": 7, "hash_log": 6} if level == 1 else {}
    parameters = zstandard.ZstdCompressionParameters.from_level(level, **options)
    return zstandard.ZstdCompressor(compression_params=parameters)


def _blocks(tensor: torch.Tensor) -> list[np.ndarray]:
    """The tensor's bytes, one row for each element, in blocks that keep temporaries small."""
    data = bytes_of(tensor.contiguous(), tensor.nbytes)
    rows = np.frombuffer(data, np.uint8).reshape(-1, tensor.element_size())
    return [rows[start : start + _BLOCK_ELEMENTS] for start in range(0, len(rows), _BLOCK_ELEMENTS)]


def _words(block: np.ndarray) -> np.ndarray:
    return block.view(f"<u{block.shape[1]}")


def _rotate_left(words: np.ndarray, bits: int) -> np.ndarray:
    return (words << bits) | (words >> (8 * words.itemsize - bits))


def _split(block: np.ndarray, dtype: str) -> list[np.ndarray]:
    if dtype in _ROTATED:
        block = _rotate_left(_words(block), 1).view(np.uint8)
    return [np.ascontiguousarray(plane) for plane in block.T]

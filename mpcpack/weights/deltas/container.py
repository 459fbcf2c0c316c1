"""A delta's bytes: signature, blocks, manifest, checksum. See docs/publishing.md."""

import json
import struct
from typing import Any, BinaryIO

import numpy as np
import xxhash
import zstandard

from mpcpack.errors import PackError
from mpcpack.packing.container import check_version
from mpcpack.weights.deltas.trees import BLOCK_BYTES, File, Meter

SIGNATURE = b"MPCDELTA"
VERSION = 1

_HEAD = struct.Struct("<8sI")
_TAIL = struct.Struct("<Q16s")
_PLANE_COUNTS = (1, 2, 4, 8)
_LARGEST_MANIFEST = 64 << 20
_TRIAL_BYTES = 32 << 10
_FEWEST_BYTES_TO_SPLIT = 512


class Writer:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._checksum = xxhash.xxh3_128()
        # The planes are noise with skewed byte counts: a harder search for repeats finds nothing.
        self._compress = zstandard.ZstdCompressor(level=1).compress
        self._write(_HEAD.pack(SIGNATURE, VERSION))

    def _write(self, data: bytes) -> None:
        self._stream.write(data)
        self._checksum.update(data)

    def _planes(self, block: bytes, count: int) -> list[bytes]:
        values = np.frombuffer(block, np.uint8)
        return [self._compress(values[index::count].tobytes()) for index in range(count)]

    def write_block(self, block: bytes, width: int | None) -> None:
        """`width` is the size of the block's elements; if unknown, a trial finds the best."""
        if len(block) < _FEWEST_BYTES_TO_SPLIT:
            width = 1
        elif width not in _PLANE_COUNTS:
            trial = block[len(block) // 2 :][:_TRIAL_BYTES]
            width = min(_PLANE_COUNTS, key=lambda count: sum(map(len, self._planes(trial, count))))
        self._write(bytes([width]))
        for frame in self._planes(block, width):
            self._write(struct.pack("<I", len(frame)))
            self._write(frame)

    def finish(self, manifest: dict[str, Any]) -> None:
        text = json.dumps(manifest, separators=(",", ":")).encode()
        if len(text) > _LARGEST_MANIFEST:
            raise PackError("There are too many files for one delta. Make one for each subfolder.")
        frame = zstandard.compress(text)
        self._write(frame + struct.pack("<Q", len(frame)))
        self._write(self._checksum.digest())


class Reader:
    """Reads a file that nobody vouches for: every length is bounded before it is used."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._decompressor = zstandard.ZstdDecompressor()
        head = file.read(0, min(file.size, _HEAD.size))
        if not head or not SIGNATURE.startswith(head[: len(SIGNATURE)]):
            raise PackError(f"{file.path} is not a delta. The order is BASE, then DELTA.")
        if file.size < _HEAD.size + _TAIL.size:
            raise self.damaged("it ends early")
        check_version(f"The delta {file.path}", _HEAD.unpack(head)[1], VERSION)
        self._manifest_size, self._checksum = _TAIL.unpack(
            file.read(file.size - _TAIL.size, _TAIL.size)
        )
        self._position = _HEAD.size
        self._blocks_end = file.size - _TAIL.size - self._manifest_size
        if self._manifest_size > _LARGEST_MANIFEST or self._blocks_end < _HEAD.size:
            raise self.damaged("its end is missing")

    def damaged(self, why: str) -> PackError:
        return PackError(f"{self._file.path} is truncated or damaged: {why}. Fetch it again.")

    def verify(self, meter: Meter) -> None:
        covered = File(self._file.name, self._file.path, self._file.size - len(self._checksum))
        if covered.digest(meter) != self._checksum.hex():
            raise self.damaged("its checksum is wrong")
        meter.advance(len(self._checksum))

    def manifest(self) -> Any:
        frame = self._file.read(self._blocks_end, self._manifest_size)
        try:
            return json.loads(self._decompress(frame, _LARGEST_MANIFEST))
        except (ValueError, RecursionError) as error:
            raise self.damaged("its manifest cannot be read") from error

    def read_block(self, size: int) -> bytes:
        (count,) = self._take(1)
        if count not in _PLANE_COUNTS:
            raise self.damaged(f"a block has {count} planes")
        block = np.empty(size, np.uint8)
        for index in range(count):
            plane = block[index::count]
            data = self._decompress(self._take(*struct.unpack("<I", self._take(4))), len(plane))
            if len(data) != len(plane):
                raise self.damaged("a block is too short")
            plane[:] = np.frombuffer(data, np.uint8)
        return block.tobytes()

    def _take(self, size: int) -> bytes:
        if size > min(2 * BLOCK_BYTES, self._blocks_end - self._position):
            raise self.damaged("a block runs past its end")
        self._position += size
        return self._file.read(self._position - size, size)

    def _decompress(self, frame: bytes, limit: int) -> bytes:
        try:
            if not 0 <= zstandard.frame_content_size(frame) <= limit:
                raise self.damaged("a part is larger than it may be")
            return self._decompressor.decompress(frame)
        except zstandard.ZstdError as error:
            raise self.damaged("a part does not decompress") from error

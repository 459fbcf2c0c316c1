"""Rebuilds the tuned files from a base and a delta."""

import os
from pathlib import Path
from typing import BinaryIO

import xxhash

from mpcpack.errors import PackError, blaming
from mpcpack.packing.files import atomic_output, create_file, refuse_replacing_inputs
from mpcpack.weights.deltas.container import Reader
from mpcpack.weights.deltas.manifest import base_and_spans
from mpcpack.weights.deltas.planning import Span
from mpcpack.weights.deltas.trees import File, Meter, Progress, blocks, regular_file


def apply_delta(
    base: str | os.PathLike[str],
    delta: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Writes the file or folder that `create_delta` was given as `tuned` to `out`.

    A wrong base or a damaged delta raises PackError and leaves `out` as it was.
    `progress(done, total)` is called with byte counts.
    """
    base, out, delta_file = Path(base), Path(out), regular_file(Path(delta))
    if not base.exists():
        raise FileNotFoundError(f"{base} does not exist.")
    reader = Reader(delta_file)
    manifest = reader.manifest()
    with blaming(str(delta_file.path)):
        needed, spans = base_and_spans(manifest, base)
    to_read = sum(file.size for file in (delta_file, *needed))
    meter = Meter(progress, to_read + sum(span.size for parts in spans for span in parts))
    reader.verify(meter)
    _check_base_sizes(base, needed)
    refuse_replacing_inputs(out, [base, delta_file.path, *(file.path for file in needed)])

    with atomic_output(out, is_folder=manifest["is_folder"], overwrite=overwrite) as new:
        for file, entry in zip(needed, manifest["base"], strict=True):
            if file.digest(meter) != entry["digest"]:
                raise _wrong_base(f"{file.path} has other contents than the original {file.name!r}")
        for name in sorted(manifest["folders"]):
            (new / name).mkdir()
        for entry, parts in zip(manifest["files"], spans, strict=True):
            path = new / entry["name"] if manifest["is_folder"] else new
            with create_file(path, 0o777 if entry["executable"] else 0o666) as stream:
                if _rebuild(parts, reader, stream, meter) != entry["digest"]:
                    raise reader.damaged(f"{entry['name']!r} does not come out as it went in")


def _wrong_base(why: str) -> PackError:
    return PackError(f"Wrong base: {why}. Use the exact revision that the delta was made from.")


def _check_base_sizes(base: Path, needed: list[File]) -> None:
    if len(needed) > 1 and not base.is_dir():
        raise _wrong_base(f"{base} is one file, and the delta needs a folder of {len(needed)}")
    for file in needed:
        if not file.path.is_file():
            raise _wrong_base(f"{base} has no file {file.name!r}")
        if (size := file.path.stat().st_size) != file.size:
            raise _wrong_base(
                f"{file.path} has {size:,} bytes, and the original {file.name!r} had {file.size:,}"
            )


def _rebuild(spans: list[Span], reader: Reader, stream: BinaryIO, meter: Meter) -> str:
    """Writes one tuned file, and returns its digest."""
    digest = xxhash.xxh3_128()
    for span in spans:
        for offset, size in blocks(span.size):
            block = span.xor(offset, reader.read_block(size))
            digest.update(block)
            stream.write(block)
            meter.advance(size)
    return digest.hexdigest()

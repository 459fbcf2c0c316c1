"""Rebuilds the tuned files from a base and a delta."""

import os
from pathlib import Path
from typing import BinaryIO

import xxhash

from mpcpack.errors import PackError
from mpcpack.packing.files import (
    atomic_output,
    check_output,
    create_file,
    refuse_replacing_inputs,
)
from mpcpack.weights.deltas.container import Reader, xor
from mpcpack.weights.deltas.manifest import Entry, Manifest, from_json
from mpcpack.weights.deltas.trees import BLOCK_BYTES, Meter, Progress, regular_file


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
    values = reader.manifest()
    try:
        manifest = from_json(values, base)
    except (LookupError, TypeError) as error:
        raise reader.damaged("its manifest is malformed") from error
    except ValueError as error:
        raise reader.damaged(str(error)) from error

    sizes = [span.size for entry in manifest.entries for span in entry.spans]
    sizes += [file.size for file in (delta_file, *manifest.base_digests)]
    meter = Meter(progress, sum(sizes))
    reader.verify(meter)
    _check_base_sizes(base, manifest)
    refuse_replacing_inputs(out, [base, delta_file.path, *(f.path for f in manifest.base_digests)])
    check_output(out, is_folder=manifest.is_folder, overwrite=overwrite)
    for file, digest in manifest.base_digests.items():
        if file.digest(meter) != digest:
            raise _wrong_base(f"{file.path} has other contents than the original {file.name!r}")

    with atomic_output(out, is_folder=manifest.is_folder, overwrite=overwrite) as new:
        for name in sorted(manifest.folders):
            (new / name).mkdir()
        for entry in manifest.entries:
            path = new / entry.name if manifest.is_folder else new
            with create_file(path, 0o777 if entry.executable else 0o666) as stream:
                _rebuild(entry, reader, stream, meter)


def _wrong_base(why: str) -> PackError:
    return PackError(f"Wrong base: {why}. Use the exact revision that the delta was made from.")


def _check_base_sizes(base: Path, manifest: Manifest) -> None:
    expected = list(manifest.base_digests)
    if len(expected) > 1 and not base.is_dir():
        raise _wrong_base(f"{base} is one file, and the delta needs a folder of {len(expected)}")
    for file in expected:
        if not file.path.is_file():
            raise _wrong_base(f"{base} has no file {file.name!r}")
        if (size := file.path.stat().st_size) != file.size:
            raise _wrong_base(
                f"{file.path} has {size:,} bytes, and the original {file.name!r} had {file.size:,}"
            )


def _rebuild(entry: Entry, reader: Reader, stream: BinaryIO, meter: Meter) -> None:
    digest = xxhash.xxh3_128()
    for span in entry.spans:
        for offset in range(0, span.size, BLOCK_BYTES):
            block = reader.read_block(min(BLOCK_BYTES, span.size - offset))
            if span.counterpart:
                block = xor(block, span.counterpart.read(offset, len(block)))
            digest.update(block)
            stream.write(block)
            meter.advance(len(block))
    if digest.hexdigest() != entry.digest:
        raise reader.damaged(f"{entry.name!r} does not come out as it went in")

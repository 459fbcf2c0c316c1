"""Writes a delta, and reports what can be read from it without the base."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from mpcpack.packing.files import atomic_write, refuse_replacing_inputs
from mpcpack.weights.deltas.container import Writer, xor
from mpcpack.weights.deltas.manifest import Entry, Manifest, to_json
from mpcpack.weights.deltas.planning import Span, plan_spans
from mpcpack.weights.deltas.trees import BLOCK_BYTES, File, Meter, Progress, list_tree


@dataclass(frozen=True)
class Unmatched:
    """Bytes of a tuned file that had no counterpart in the base."""

    file: str
    start: int
    size: int
    tensor: str | None

    def __str__(self) -> str:
        what = f"{self.file}  bytes {self.start:,} to {self.start + self.size:,}"
        return _printable(f"{what}  {self.tensor}" if self.tensor else what)


def _printable(line: str) -> str:
    return line if line.isprintable() else ascii(line)


@dataclass(frozen=True)
class DeltaReport:
    tuned_bytes: int
    delta_bytes: int
    unmatched: tuple[Unmatched, ...]
    left_out: tuple[str, ...] = ()

    @property
    def unmatched_bytes(self) -> int:
        return sum(part.size for part in self.unmatched)

    def __str__(self) -> str:
        sizes = f"The delta takes {self.delta_bytes:,} bytes for {self.tuned_bytes:,} tuned bytes."
        if self.left_out:
            sizes += "\nLeft out as hidden (--hidden takes them):"
            sizes += "".join(f"\n  {_printable(name)}" for name in self.left_out)
        if not self.unmatched:
            return f"{sizes}\nEvery byte had a counterpart in the base."
        heading = (
            f"{self.unmatched_bytes:,} bytes ({self.unmatched_bytes / self.tuned_bytes:.1%}) had "
            "no counterpart in the base and are readable without it:"
        )
        return "\n".join([sizes, heading, *(f"  {part}" for part in self.unmatched)])


def create_delta(
    base: str | os.PathLike[str],
    tuned: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    hidden: bool = False,
    progress: Progress | None = None,
) -> DeltaReport:
    """Writes the file `out`, from which `apply_delta` and `base` rebuild `tuned` exactly.

    `base` and `tuned` are files or folders. `progress(done, total)` is called with byte counts.
    Names in a folder that start with a dot are left out, unless `hidden` is set.
    A delta is not encryption: see the report's `unmatched` before publishing one.
    """
    base_tree, tuned_tree = list_tree(Path(base), hidden), list_tree(Path(tuned), hidden)
    refuse_replacing_inputs(Path(out), (f.path for f in base_tree.files + tuned_tree.files))
    with atomic_write(out, overwrite=overwrite) as stream:
        plan = plan_spans(base_tree, tuned_tree)
        used = {s.counterpart.file for spans in plan.values() for s in spans if s.counterpart}
        needed = [file for file in base_tree.files if file in used or not base_tree.is_folder]
        tuned_bytes = sum(file.size for file in plan)
        meter = Meter(progress, tuned_bytes + sum(file.size for file in needed))
        digests = {file: file.digest(meter) for file in needed}
        writer = Writer(stream)
        entries = [_write_file(writer, file, spans, meter) for file, spans in plan.items()]
        writer.finish(to_json(Manifest(digests, tuned_tree.is_folder, tuned_tree.folders, entries)))
    return DeltaReport(tuned_bytes, writer.size, tuple(_unmatched(plan)), (*tuned_tree.left_out,))


def _write_file(writer: Writer, file: File, spans: list[Span], meter: Meter) -> Entry:
    digest = xxhash.xxh3_128()
    start = 0
    for span in spans:
        for offset in range(0, span.size, BLOCK_BYTES):
            block = file.read(start + offset, min(BLOCK_BYTES, span.size - offset))
            digest.update(block)
            if span.counterpart:
                block = xor(block, span.counterpart.read(offset, len(block)))
            writer.write_block(block, span.tensor.width if span.tensor else None)
            meter.advance(len(block))
        start += span.size
    return Entry(file.name, file.executable, digest.hexdigest(), spans)


def _unmatched(plan: dict[File, list[Span]]) -> Iterator[Unmatched]:
    for file, spans in plan.items():
        start = 0
        for span in spans:
            if span.counterpart is None:
                tensor = span.tensor.name if span.tensor else None
                yield Unmatched(file.name, start, span.size, tensor)
            start += span.size

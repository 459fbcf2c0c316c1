"""Writes a delta, and reports what can be read from it without the base."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import xxhash

from mpcpack._text import printable
from mpcpack.packing.files import atomic_write, refuse_replacing_inputs
from mpcpack.weights.deltas.container import Writer
from mpcpack.weights.deltas.manifest import to_json
from mpcpack.weights.deltas.planning import Span, plan_spans
from mpcpack.weights.deltas.trees import File, Meter, Progress, blocks, list_tree


@dataclass(frozen=True)
class Unmatched:
    """Bytes of a tuned file that had no counterpart in the base."""

    file: str
    start: int
    size: int
    tensor: str | None

    def __str__(self) -> str:
        what = f"{self.file}  bytes {self.start:,} to {self.start + self.size:,}"
        return printable(f"{what}  {self.tensor}" if self.tensor else what)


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
            sizes += "".join(f"\n  {printable(name)}" for name in self.left_out)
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
        used = {span.base for spans in plan.values() for span in spans}
        needed = [file for file in base_tree.files if file in used or not base_tree.is_folder]
        meter = Meter(progress, sum(file.size for file in (*plan, *needed)))
        bases = [{"name": f.name, "size": f.size, "digest": f.digest(meter)} for f in needed]
        writer, numbers = Writer(stream), {file: number for number, file in enumerate(needed)}
        files = [
            {
                "name": file.name,
                "executable": file.executable,
                "digest": _write_file(writer, file, spans, meter),
                "spans": [to_json(span, numbers) for span in spans],
            }
            for file, spans in plan.items()
        ]
        layout = {"is_folder": tuned_tree.is_folder, "folders": tuned_tree.folders}
        writer.finish({"base": bases, **layout, "files": files})
        sizes = sum(file.size for file in plan), stream.tell()
    return DeltaReport(*sizes, tuple(_unmatched(plan)), tuple(tuned_tree.left_out))


def _write_file(writer: Writer, file: File, spans: list[Span], meter: Meter) -> str:
    """Writes the blocks of one tuned file, and returns its digest."""
    digest, start = xxhash.xxh3_128(), 0
    for span in spans:
        for offset, size in blocks(span.size):
            block = file.read(start + offset, size)
            digest.update(block)
            writer.write_block(span.xor(offset, block), span.tensor.width if span.tensor else None)
            meter.advance(size)
        start += span.size
    return digest.hexdigest()


def _unmatched(plan: dict[File, list[Span]]) -> Iterator[Unmatched]:
    for file, spans in plan.items():
        starts = accumulate((span.size for span in spans), initial=0)
        for span, start in zip(spans, starts, strict=False):
            if span.base is None:
                yield Unmatched(file.name, start, span.size, getattr(span.tensor, "name", None))

"""Cuts each tuned file into spans, and gives each span its counterpart in the base."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from mpcpack.weights.deltas.pairing import pair_tensors
from mpcpack.weights.deltas.tensors import FLOAT_WIDTHS, Tensor, cast, list_tensors
from mpcpack.weights.deltas.trees import File, Meter, Tree

_SHARD_NUMBER = re.compile(r"[-_.]?\d+(-of-\d+)?")


@dataclass(frozen=True)
class Span:
    """Tuned bytes. Their counterpart lies in `base` from `start` on, if they have one.

    It is converted from one of two float `dtypes` to the other, if those are given.
    """

    size: int
    base: File | None = None
    start: int = 0
    dtypes: tuple[str, ...] = ()
    tensor: Tensor | None = None

    def in_base(self, size: int) -> int:
        """How many bytes of the base it takes to cover `size` tuned bytes."""
        source, target = map(FLOAT_WIDTHS.__getitem__, self.dtypes) if self.dtypes else (1, 1)
        return size // target * source

    def xor(self, offset: int, block: bytes) -> bytes:
        """Turns a tuned block into what the delta stores, and back."""
        if self.base is None:
            return block
        other = self.base.read(self.start + self.in_base(offset), self.in_base(len(block)))
        other = cast(other, *self.dtypes) if self.dtypes else other
        return (np.frombuffer(block, np.uint8) ^ np.frombuffer(other, np.uint8)).tobytes()


def plan_spans(base: Tree, tuned: Tree) -> dict[File, list[Span]]:
    tensors = {file: list_tensors(file) for file in (*base.files, *tuned.files)}
    base_tensors = [tensor for file in base.files for tensor in tensors[file]]
    pairs = pair_tensors(base_tensors, [tensor for file in tuned.files for tensor in tensors[file]])
    header_sizes = {file: found[0].start for file, found in tensors.items() if found}
    whole_files = _WholeFiles(base, tuned)
    plan = {}
    for file in tuned.files:
        if base_tensors and tensors[file]:
            spans = _tensor_spans(file, tensors[file], pairs, header_sizes)
        else:
            spans = whole_files.spans(file)
        plan[file] = [span for span in spans if span.size]
    return plan


def _tensor_spans(
    file: File, tensors: list[Tensor], pairs: dict[Tensor, Tensor], header_sizes: dict[File, int]
) -> Iterator[Span]:
    size = header_sizes[file]
    origin = next((pairs[tensor].file for tensor in tensors if tensor in pairs), None)
    yield Span(size, origin if origin and header_sizes[origin] == size else None)
    for tensor in tensors:
        covered = 0
        if other := pairs.get(tensor):
            dtypes = (other.dtype, tensor.dtype)
            converts = len(FLOAT_WIDTHS.keys() & dtypes) == 2
            available = other.size // other.width * tensor.width if converts else other.size
            covered = min(tensor.size, available)
            yield Span(covered, other.file, other.start, dtypes if converts else (), tensor)
        yield Span(tensor.size - covered, tensor=tensor)


class _WholeFiles:
    """Counterparts for files that have to be taken as plain bytes."""

    def __init__(self, base: Tree, tuned: Tree) -> None:
        self._base, self._tuned = base, tuned
        self._digest = cache(lambda file: file.digest(Meter()))
        self._base_shards, self._tuned_shards = _shard_sets(base), _shard_sets(tuned)
        self._by_name = {file.name: file for file in base.files}
        self._by_last_name = {file.path.name: file for file in base.files}
        self._by_size = defaultdict(list)
        for file in base.files:
            self._by_size[file.size].append(file)

    def spans(self, file: File) -> Iterator[Span]:
        others, skipped = self._counterparts(file)
        left = file.size
        for other in others:
            start = min(skipped, other.size)
            size = min(left, other.size - start)
            yield Span(size, other, start)
            skipped -= start
            left -= size
        yield Span(left)

    def _counterparts(self, file: File) -> tuple[list[File], int]:
        """Base files to lay end to end, and the place in them where `file` begins."""
        if len(self._base.files) == len(self._tuned.files) == 1:
            return self._base.files, 0
        ours = self._tuned_shards[_shard_set_name(file)]
        theirs = self._base_shards.get(_shard_set_name(file), [])
        namesake = self._by_name.get(file.name)
        if namesake and (namesake.size == file.size or len(ours) == len(theirs)):
            return [namesake], 0
        for other in self._by_size.get(file.size, ()):
            if self._digest(other) == self._digest(file):
                return [other], 0
        place = sum(shard.size for shard in ours[: ours.index(file)])
        if theirs:
            return theirs, place
        if moved := self._by_last_name.get(file.path.name):
            return [moved], 0
        # A lone file may have any name: take it for the largest thing on the other side.
        if not self._tuned.is_folder and self._base_shards:
            return _largest(self._base_shards), 0
        if not self._base.is_folder and ours is _largest(self._tuned_shards):
            return self._base.files, place
        return [], 0


def _shard_set_name(file: File) -> str:
    folder, _, name = file.name.rpartition("/")
    return f"{folder}/{_SHARD_NUMBER.sub('', name)}"


def _shard_sets(tree: Tree) -> dict[str, list[File]]:
    """Groups the files whose names differ only in their numbers, in the order of those."""
    sets = defaultdict(list)
    for file in sorted(tree.files, key=lambda each: list(map(int, re.findall(r"\d+", each.name)))):
        sets[_shard_set_name(file)].append(file)
    return dict(sets)


def _largest(sets: dict[str, list[File]]) -> list[File]:
    return max(sets.values(), key=lambda files: sum(file.size for file in files))

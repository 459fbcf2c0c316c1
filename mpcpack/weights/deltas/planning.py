"""Cuts each tuned file into spans, and gives each span its counterpart in the base."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from mpcpack.weights.deltas.pairing import pair_tensors
from mpcpack.weights.deltas.tensors import FLOAT_WIDTHS, Tensor, cast, list_tensors
from mpcpack.weights.deltas.trees import File, Tree

_SHARD_NUMBER = re.compile(r"[-_.]?\d+(-of-\d+)?")


@dataclass(frozen=True)
class Counterpart:
    """Bytes of the base from `start` on, converted between two float types if `dtypes` is set."""

    file: File
    start: int
    dtypes: tuple[str, str] | None = None

    def stored_size(self, size: int) -> int:
        """How many bytes of the file it takes to cover `size` tuned bytes."""
        if self.dtypes is None:
            return size
        return size // FLOAT_WIDTHS[self.dtypes[1]] * FLOAT_WIDTHS[self.dtypes[0]]

    def read(self, offset: int, size: int) -> bytes:
        data = self.file.read(self.start + self.stored_size(offset), self.stored_size(size))
        return data if self.dtypes is None else cast(data, *self.dtypes)


@dataclass(frozen=True)
class Span:
    size: int
    counterpart: Counterpart | None = None
    tensor: Tensor | None = None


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
    end = header_sizes[file]
    origin = next((pairs[tensor].file for tensor in tensors if tensor in pairs), None)
    yield Span(end, Counterpart(origin, 0) if origin and header_sizes[origin] == end else None)
    for tensor in tensors:
        yield Span(tensor.start - end)
        covered = 0
        if other := pairs.get(tensor):
            dtypes, available = None, other.size
            if other.dtype != tensor.dtype and {other.dtype, tensor.dtype} <= FLOAT_WIDTHS.keys():
                dtypes = (other.dtype, tensor.dtype)
                available = other.size // other.width * tensor.width
            covered = min(tensor.size, available)
            yield Span(covered, Counterpart(other.file, other.start, dtypes), tensor)
        yield Span(tensor.size - covered, None, tensor)
        end = tensor.start + tensor.size
    yield Span(file.size - end)


class _WholeFiles:
    """Counterparts for files that have to be taken as plain bytes."""

    def __init__(self, base: Tree, tuned: Tree) -> None:
        self._base, self._tuned = base, tuned
        self._digest = cache(File.digest)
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
            yield Span(size, Counterpart(other, start))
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

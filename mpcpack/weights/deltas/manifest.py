"""The table of contents of a delta, to and from JSON values."""

from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TypeVar

from mpcpack.weights.deltas.planning import Counterpart, Span
from mpcpack.weights.deltas.tensors import FLOAT_WIDTHS
from mpcpack.weights.deltas.trees import File

_T = TypeVar("_T")


@dataclass(frozen=True)
class Entry:
    name: str
    executable: bool
    digest: str
    spans: list[Span]


@dataclass(frozen=True)
class Manifest:
    base_digests: dict[File, str]
    is_folder: bool
    folders: list[str]
    entries: list[Entry]


def to_json(manifest: Manifest) -> dict[str, Any]:
    numbers = {file: number for number, file in enumerate(manifest.base_digests)}

    def span_to_json(span: Span) -> list[Any]:
        if (other := span.counterpart) is None:
            return [span.size]
        return [span.size, numbers[other.file], other.start, *(other.dtypes or ())]

    return {
        "base": [
            {"name": file.name, "size": file.size, "digest": digest}
            for file, digest in manifest.base_digests.items()
        ],
        "is_folder": manifest.is_folder,
        "folders": manifest.folders,
        "files": [
            {
                "name": entry.name,
                "executable": entry.executable,
                "digest": entry.digest,
                "spans": [span_to_json(span) for span in entry.spans],
            }
            for entry in manifest.entries
        ],
    }


def from_json(values: Any, base: Path) -> Manifest:
    """Places the base's files under `base`. A ValueError says what is out of order."""
    base_files = [
        File(name, base / name if base.is_dir() else base, _count(each["size"]))
        for each in values["base"]
        for name in [_inner_path(each["name"])]
    ]
    digests = [_typed(each["digest"], str) for each in values["base"]]
    entries = [
        Entry(
            _inner_path(each["name"]),
            _typed(each["executable"], bool),
            _typed(each["digest"], str),
            [_span(span, base_files) for span in each["spans"]],
        )
        for each in values["files"]
    ]
    folders = [_inner_path(name) for name in _typed(values["folders"], list)]
    names, parents = [*folders, *(entry.name for entry in entries)], {"", *folders}
    if len(set(names)) < len(names) or any(n.rpartition("/")[0] not in parents for n in names):
        raise ValueError("its entries do not form a tree")
    if not _typed(values["is_folder"], bool) and (folders or len(entries) != 1):
        raise ValueError("it should hold exactly one file")
    base_digests = dict(zip(base_files, digests, strict=True))
    return Manifest(base_digests, values["is_folder"], folders, entries)


def _span(values: Any, base_files: list[File]) -> Span:
    size = _count(values[0])
    if len(values) == 1:
        return Span(size)
    dtypes = (values[3], values[4]) if len(values) > 3 else None
    other = Counterpart(base_files[_count(values[1])], _count(values[2]), dtypes)
    if other.start + other.stored_size(size) > other.file.size:
        raise ValueError("an entry reads past the end of the base")
    if dtypes and size % FLOAT_WIDTHS[dtypes[1]]:
        raise ValueError("an entry ends inside a number")
    return Span(size, other)


def _inner_path(name: Any) -> str:
    for part in _typed(name, str).split("/"):
        if part in ("", "..") or "\0" in part or PurePath(part).name != part:
            raise ValueError(f"the entry {name!r} points outside its folder")
    return name


def _typed(value: Any, kind: type[_T]) -> _T:
    if type(value) is not kind:
        raise TypeError(value)
    return value


def _count(value: Any) -> int:
    if _typed(value, int) < 0:
        raise TypeError(value)
    return value

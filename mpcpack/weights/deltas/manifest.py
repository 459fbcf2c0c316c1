"""The table of contents of a delta, which is JSON, and the checks of one from outside."""

from pathlib import Path, PurePath
from typing import Any

from mpcpack.weights.deltas.planning import Span
from mpcpack.weights.deltas.tensors import FLOAT_WIDTHS
from mpcpack.weights.deltas.trees import File

_SCHEMA = {
    "base": [{"name": str, "size": int, "digest": str}],
    "is_folder": bool,
    "folders": [str],
    "files": [{"name": str, "executable": bool, "digest": str, "spans": [list]}],
}


def _conforms(value: Any, schema: Any) -> bool:
    if isinstance(schema, dict):
        return type(value) is dict and all(_conforms(value.get(key), schema[key]) for key in schema)
    if isinstance(schema, list):
        return type(value) is list and all(_conforms(item, *schema) for item in value)
    return type(value) is schema and (schema is not int or value >= 0)


def to_json(span: Span, numbers: dict[File, int]) -> list[object]:
    counterpart = [numbers[span.base], span.start, *span.dtypes] if span.base else []
    return [span.size, *counterpart]


def base_and_spans(manifest: Any, base: Path) -> tuple[list[File], list[list[Span]]]:
    """The files needed under `base`, and each tuned file's spans. A ValueError names a fault."""
    if not _conforms(manifest, _SCHEMA):
        raise ValueError("its manifest is malformed")
    folders, files = manifest["folders"], manifest["files"]
    names, parents = [*folders, *(entry["name"] for entry in files)], {"", *folders}
    for name in [*names, *(entry["name"] for entry in manifest["base"])]:
        for part in name.split("/"):
            if part in ("", "..") or "\0" in part or PurePath(part).name != part:
                raise ValueError(f"the entry {name!r} points outside its folder")
    if len(set(names)) < len(names) or any(n.rpartition("/")[0] not in parents for n in names):
        raise ValueError("its entries do not form a tree")
    if not manifest["is_folder"] and (folders or len(files) != 1):
        raise ValueError("it should hold exactly one file")
    needed = [
        File(entry["name"], base / entry["name"] if base.is_dir() else base, entry["size"])
        for entry in manifest["base"]
    ]
    return needed, [[_span(fields, needed) for fields in entry["spans"]] for entry in files]


def _span(fields: list[Any], needed: list[File]) -> Span:
    if len(fields) not in (1, 3, 5) or not _conforms(fields[:3], [int]):
        raise ValueError("a span is malformed")
    if len(fields) == 1:
        return Span(*fields)
    size, number, start, *dtypes = fields
    span = Span(size, needed[number], start, tuple(dtypes))
    if start + span.in_base(size) > needed[number].size:
        raise ValueError("an entry reads past the end of the base")
    if dtypes and size % FLOAT_WIDTHS[dtypes[1]]:
        raise ValueError("an entry ends inside a number")
    return span

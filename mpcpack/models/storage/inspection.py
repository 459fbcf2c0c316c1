"""Says what a packed file holds. It unpickles nothing, and shows no share, weight or key."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mpcpack._text import printable
from mpcpack.errors import PackError
from mpcpack.packing.container import Container, element_count
from mpcpack.packing.model_state import PendingModels
from mpcpack.packing.reading import Reader
from mpcpack.packing.values import document_kind, unpack_document
from mpcpack.weights.deltas import container as deltas
from mpcpack.weights.deltas.trees import Meter, regular_file

Row = tuple[str, str]
Tables = tuple[list[Row], list[Row]]  # facts about the whole, and its entries

_DEEPEST = 8


def describe_file(path: Path, limit: int | None = None) -> str:
    """A heading and a table. `limit` shortens each long list to that many rows."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give one of the files in it.")
    with path.open("rb") as file:
        is_delta = file.read(len(deltas.SIGNATURE)) == deltas.SIGNATURE
    try:
        kind, (facts, entries) = ("delta", _delta(path)) if is_delta else _packed(path.read_bytes())
    except PackError as error:
        raise PackError(f"Cannot describe {path}. {error}") from error
    except (OSError, ImportError, MemoryError):
        raise
    except Exception as error:  # the checksum does not vouch for the structure
        raise PackError(f"Cannot describe {path}: its contents are malformed.") from error
    if limit is not None and len(entries) > limit:
        entries = [*entries[:limit], ("...", f"and {len(entries) - limit:,} more")]
    lines = [f"{path}: {printable(kind)}, {path.stat().st_size:,} bytes, checksum correct"]
    for rows in filter(None, (facts, entries)):
        width = min(max(len(name) for name, _ in rows), 60)
        lines += ["", *(printable(f"  {name:<{width}}  {text}") for name, text in rows)]
    return "\n".join(lines)


def _delta(path: Path) -> Tables:
    file = regular_file(path)
    reader = deltas.Reader(file)
    reader.verify(Meter(None, file.size))
    manifest = reader.manifest()
    facts = [
        ("needs", f"{e['name']}, {e['size']:,} bytes, xxh3 {e['digest']}") for e in manifest["base"]
    ]
    entries = []
    for entry in manifest["files"]:
        size = sum(span[0] for span in entry["spans"])
        clear = sum(span[0] for span in entry["spans"] if len(span) == 1)
        entries.append((entry["name"], f"{size:,} bytes, of which {clear:,} have no base"))
    return facts, entries


def _packed(packed: bytes) -> tuple[str, Tables]:
    if (kind := document_kind(packed)) == "values":
        return kind, _values(packed)
    describe = {"model": _model, "shares": _shares, "encoded": _encoded}.get(kind, _unknown)
    return kind, describe(unpack_document(packed, kind))


_PICKLED = object()


class _ModelWeights(PendingModels):
    def match(self, state: Any) -> Any:
        return {"model weights": state}


def _values(packed: bytes) -> Tables:
    container = Container(packed)
    structure, facts = container.open(), []
    if isinstance(structure, list) and structure[:1] == ["pickled"]:
        facts = [("pickled", f"{structure[2]}; unpacking needs allow_pickle=True")]
        structure = structure[3]
    stand_ins = [_PICKLED] * str(structure).count("'object'") if facts else []
    values = Reader(container, stand_ins, _ModelWeights(None), lend=False).value(structure)
    return facts, list(_tree(values, "", scalars=True))


def _tensor(dtype: object, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def _tree(value: Any, path: str, *, scalars: bool, seen: set[int] | None = None) -> Iterator[Row]:
    seen = set() if seen is None else seen
    name = path.lstrip(".") or "value"
    if isinstance(value, Mapping | list | tuple) and value:
        if id(value) in seen or path.count("[") > _DEEPEST:
            yield name, f"{type(value).__name__} of {len(value):,}"
            return
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            step = f".{key}" if isinstance(key, str) else f"[{key!r:.40}]"
            yield from _tree(item, path + step, scalars=scalars, seen=seen)
    elif value is _PICKLED:
        yield name, "pickled object"
    elif hasattr(value, "dtype") and hasattr(value, "shape"):
        yield name, _tensor(value.dtype, value.shape)
    elif isinstance(value, bytes | bytearray):
        yield name, f"{len(value):,} bytes"
    else:
        yield name, f"{type(value).__name__} {value!r:.60}" if scalars else type(value).__name__


def _counted(names: Iterator[str]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in Counter(names).most_common())


def _codecs(encoded: Mapping[str, Any]) -> Row:
    return "codecs", ", ".join(str(name) for name, _ in encoded["stages"]) or "none"


def _model(document: Mapping[str, Any]) -> Tables:
    import onnx

    structure = document["structure"]
    facts = [("version", str(document["version"]))]
    if structure["form"] == "onnx":
        graph = onnx.load_from_string(structure["graph"]).graph
        for name, shape, pinned in structure["inputs"]:
            sizes = "any shape" if shape is None else str(shape).replace("None", "any")
            fixed = f", fixed along axis {', '.join(map(str, pinned))}" if pinned else ""
            facts.append(("input", f"{name} {sizes}{fixed}"))
        facts += [("output", entry.name) for entry in graph.output]
        facts.append(("mode", "training" if structure["training"] else "evaluation"))
        facts.append(("operators", _counted(node.op_type for node in graph.node)))
    else:
        classes = (record.get("class", "converted model") for record in structure["modules"])
        facts.append(("modules", _counted(classes)))
    weights = structure["weights"]
    numbers = sum(element_count(entry["shape"]) for entry in weights.values())
    facts.append(("weights", f"{numbers:,} numbers in {len(weights):,} tensors"))
    if document["encoded"]:
        facts.append(_codecs(document["weights"]))
    entries = [
        (name, _tensor(entry["dtype"], entry["shape"]) + ", not trained" * (not entry["trainable"]))
        for name, entry in weights.items()
    ]
    return facts, entries


def _shares(document: Mapping[str, Any]) -> Tables:
    facts = [
        ("version", str(document["version"])),
        ("party", f"rank {document['rank']} of {document['world_size']}"),
        ("precision", f"{document['precision_bits']} bits"),
        ("save", str(document["save"])),
        ("models", str(len(document["models"]))),
    ]
    entries = [
        (f"share {index}", f"{entry['sharing']} {list(entry['share'].shape)}")
        for index, entry in enumerate(document["shares"])
    ]
    return facts, entries


def _encoded(document: Mapping[str, Any]) -> Tables:
    return [_codecs(document)], list(_tree(document["data"], "", scalars=False))


def _unknown(document: Mapping[str, Any]) -> Tables:
    return [], list(_tree(document, "", scalars=False))

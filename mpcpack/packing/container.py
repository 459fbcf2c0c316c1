"""The outer layer of packed bytes: a safetensors file with a version, a kind and a checksum.

The safetensors library can neither write without copying nor lend views of a buffer, so its
framing is written here. The tests read the result back with the library.
"""

import json
import re
import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from xxhash import xxh3_128

from mpcpack.errors import PackError

Node = Any  # a part of the structure
Chunk = bytes | memoryview

VERSION = "1"
MAX_DEPTH = 128
MAX_DIMENSIONS = 64
MAX_RANGE_BITS = 1024  # making a range divides, which takes quadratic time
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

# Types that every release of safetensors knows: our name, its code and the size of an element.
ELEMENT_TYPES = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "float32": ("F32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float64": ("F64", 8),
}
_ELEMENT_BYTES = dict(ELEMENT_TYPES.values())

# The checksum's digits sit at a fixed place, so that it can cover every other byte.
_LENGTH_BYTES = 8
_OPENING = b'{"__metadata__":{"checksum":"'
_CHECKSUM_START = _LENGTH_BYTES + len(_OPENING)
_CHECKSUM_END = _CHECKSUM_START + 32
_DATA_ALIGNMENT = 64
_MAX_INLINE_STRUCTURE = 1 << 20

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.?)*"?', re.DOTALL)


class Payload(NamedTuple):
    """Flat bytes. The header calls them a typed tensor where safetensors has the `element`."""

    data: Chunk
    element: str = ""
    shape: Sequence[int] = ()
    alignment: int = 1


def damaged(detail: str) -> PackError:
    return PackError(f"The packed bytes are damaged: {detail}. Fetch or pack them again.")


def too_deep() -> PackError:
    return PackError(
        f"The value contains itself or is nested more than {MAX_DEPTH} levels deep. "
        "Flatten it before packing."
    )


def check_version(subject: str, found: object, known: object) -> None:
    if found != known:
        raise PackError(
            f"{subject} has format version {found!r:.20}, and this mpcpack reads version {known}. "
            "Upgrade mpcpack."
        )


def element_count(shape: object) -> int:
    """The number of elements in a shape that came from outside."""
    if type(shape) is not list or len(shape) > MAX_DIMENSIONS:
        raise damaged(f"a shape is not a list of at most {MAX_DIMENSIONS} sizes")
    count = 1
    for size in shape:
        if type(size) is not int or not 0 <= size < 1 << 63:
            raise damaged("a shape has an impossible size")
        count *= size
    return count


def write_container(kind: str, structure: object, payloads: list[Payload]) -> list[Chunk]:
    """The file as a header followed by the payloads' own memory."""
    text = _to_json(structure)
    if len(text) > _MAX_INLINE_STRUCTURE:
        payloads = [*payloads, Payload(text.encode())]
        text = _to_json(["elsewhere", len(payloads) - 1])

    # safetensors allows no gaps, so widest elements first is what keeps every payload aligned.
    order = sorted(range(len(payloads)), key=lambda index: -payloads[index].alignment)
    metadata = {"checksum": "", "format": "mpcpack", "version": VERSION, "kind": kind}
    header: dict[object, object] = {"__metadata__": metadata | {"structure": text}}
    chunks: list[Chunk] = []
    offset = 0
    for index in order:
        data, element, shape, _ = payloads[index]
        if element not in ELEMENT_TYPES:
            element, shape = "uint8", [len(data)]
        code, end = ELEMENT_TYPES[element][0], offset + len(data)
        header[index] = {"dtype": code, "shape": shape, "data_offsets": (offset, end)}
        if end > offset:
            chunks.append(data)
        offset = end

    rest = _to_json(header).encode().removeprefix(_OPENING)
    rest += b" " * (-(_CHECKSUM_END + len(rest)) % _DATA_ALIGNMENT)
    length = _CHECKSUM_END - _LENGTH_BYTES + len(rest)
    if length > MAX_HEADER_BYTES:
        raise PackError(
            f"{len(payloads):,} separate tensors are more than one header can list. "
            "Stack them into fewer tensors."
        )
    start = length.to_bytes(_LENGTH_BYTES, "little") + _OPENING
    checksum = xxh3_128(start)
    for chunk in (rest, *chunks):
        checksum.update(chunk)
    return [b"".join((start, checksum.hexdigest().encode(), rest)), *chunks]


def byte_view(packed: Any) -> memoryview:
    try:
        view = memoryview(packed)
    except TypeError:
        raise TypeError(
            f"Expected packed bytes, not {type(packed).__name__}. "
            "For a file, pass Path(name).read_bytes()."
        ) from None
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


class Container:
    """Packed bytes whose header has been read. `open` checks the rest."""

    def __init__(self, packed: Any) -> None:
        self.view = view = byte_view(packed)
        if view[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{":
            raise PackError(
                f"These {len(view):,} bytes were not packed by mpcpack, or are cut short."
            )
        length = int.from_bytes(view[:_LENGTH_BYTES], "little")
        if length > MAX_HEADER_BYTES:
            raise damaged(f"the header claims {length:,} bytes, over the limit of 100 MB")
        self._data_start = _LENGTH_BYTES + length
        if self._data_start > len(view):
            raise damaged(f"they are truncated inside the header, at {len(view):,} bytes")
        is_ours = view[_LENGTH_BYTES:_CHECKSUM_START] == _OPENING
        self._entries = _parse_json(view[_LENGTH_BYTES : self._data_start]) if is_ours else {}
        metadata = self._entries.pop("__metadata__", None)
        if type(metadata) is not dict or metadata.get("format") != "mpcpack":
            raise PackError(
                "These bytes were not packed by mpcpack, or their header was changed since. "
                "Read a plain safetensors file with the safetensors library."
            )
        if not all(type(metadata.get(key)) is str for key in ("version", "kind", "structure")):
            raise damaged("the metadata is incomplete")
        check_version("This packed value", metadata["version"], VERSION)
        self.kind: str = metadata["kind"]
        self._structure: str = metadata["structure"]
        self._unread: dict[str, tuple[int, int]] = {}

    def open(self) -> Any:
        """Checks the layout and the checksum, and returns the structure."""
        self._unread = {name: _span(entry) for name, entry in self._entries.items()}
        covered = 0
        for start, end in sorted(self._unread.values()):
            if start != covered:
                raise damaged("tensors overlap or leave a gap")
            covered = end
        expected, found = self._data_start + covered, len(self.view)
        if found != expected:
            fault = "are truncated" if found < expected else "run on past their end"
            raise damaged(f"they {fault} ({found:,} bytes where the header says {expected:,})")

        checksum = xxh3_128(self.view[:_CHECKSUM_START])
        checksum.update(self.view[_CHECKSUM_END:])
        if self.view[_CHECKSUM_START:_CHECKSUM_END] != checksum.hexdigest().encode():
            raise damaged("the checksum does not match")

        structure = _parse_json(self._structure)
        if type(structure) is list and len(structure) == 2 and structure[0] == "elsewhere":
            return _parse_json(self.take(structure[1]))
        return structure

    def take(self, index: object) -> memoryview:
        """A payload. Each is handed out once, so a small input cannot ask for many copies."""
        span = self._unread.pop(str(index), None) if type(index) is int else None
        if span is None:
            raise damaged("a tensor is missing or used twice")
        return self.view[self._data_start + span[0] : self._data_start + span[1]]

    def expect_all_taken(self) -> None:
        if self._unread:
            raise damaged("they hold a tensor that the structure does not use")


def _span(entry: Any) -> tuple[int, int]:
    try:
        start, end = entry["data_offsets"]
        size = _ELEMENT_BYTES[entry["dtype"]] * element_count(entry["shape"])
    except (KeyError, TypeError, ValueError):
        raise damaged("a tensor's entry in the header is malformed") from None
    if type(start) is not int or type(end) is not int or end - start != size:
        raise damaged("a tensor's shape does not match its size")
    return start, end


def _parse_json(source: str | memoryview) -> Any:
    try:
        text = source if isinstance(source, str) else str(source, "ascii")
        # The parser's only guard is the recursion limit; past a raised one it overflows the stack.
        if len(text) > 2000 and sys.getrecursionlimit() > 2000 and _json_depth(text) > 1000:
            raise RecursionError
        return json.loads(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        raise damaged("the header is not valid JSON") from None


def _json_depth(text: str) -> int:
    brackets = re.sub(r"[^][{}]+", "", _JSON_STRING.sub("", text))
    return max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0)

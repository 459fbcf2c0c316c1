"""Turns a value into a JSON structure and a list of payloads.

None, booleans and ordinary numbers and strings stand for themselves. Everything else is a
list that starts with a tag; docs/formats.md has the table.
"""

import builtins
import collections
import math
import re
import struct
import sys
import types
from array import array
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from mpcpack import packing
from mpcpack.packing import model_state
from mpcpack.packing.container import MAX_DEPTH, MAX_RANGE_BITS, Chunk, Node, Payload, too_deep
from mpcpack.packing.encrypted import is_crypten_model, refuse_encrypted

_MAX_INLINE_TEXT = 1024
_MAX_INLINE_BYTES = 32
_MIN_NUMBER_RUN = 64
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Writer:
    """One value's trip out. Objects with no native form collect in `foreign`."""

    def __init__(self, *, models_by_name: bool, attributes: bool) -> None:
        self.payloads: list[Payload] = []
        self.foreign: list[object] = []
        self._models_by_name = models_by_name
        self._attributes = attributes
        self._depth = 0
        # Holding each object keeps its id from being reused by a temporary.
        self._seen: dict[int, tuple[int, object]] = {}

    def node(self, value: Any) -> Node:
        match type(value):
            case builtins.str:
                return self._str(value)
            case builtins.int:
                return value if value.bit_length() < 64 else ["int", format(value, "x")]
            case builtins.float:
                return value if math.isfinite(value) else ["float", struct.pack(">d", value).hex()]
            case builtins.bool | types.NoneType:
                return value
            case builtins.complex:
                return ["complex", self.node(value.real), self.node(value.imag)]
            case builtins.list | builtins.tuple | builtins.set | builtins.frozenset:
                return self._collection(value)
            case builtins.dict:
                return ["dict", *self.nodes(chain.from_iterable(value.items()))]
            # A state dict keeps its layers' versions in this attribute, and CrypTen insists on it.
            case collections.OrderedDict if vars(value).keys() <= {"_metadata"}:
                items = chain([vars(value).get("_metadata")], chain.from_iterable(value.items()))
                return ["ordereddict", *self.nodes(items)]
            case builtins.bytes | builtins.bytearray:
                inline = len(value) <= _MAX_INLINE_BYTES
                source = value.hex() if inline else self.payload(memoryview(value))
                return [type(value).__name__, source]
            case builtins.range | builtins.slice:
                parts = (value.start, value.stop, value.step)
                if type(value) is slice or max(map(int.bit_length, parts)) <= MAX_RANGE_BITS:
                    return [type(value).__name__, *self.nodes(parts)]
        return self._once(value)

    def nodes(self, items: Iterable[object]) -> list[Node]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise too_deep()
        nodes = list(map(self.node, items))
        self._depth -= 1
        return nodes

    def payload(
        self, data: Chunk, element: str = "", shape: Sequence[int] = (), alignment: int = 1
    ) -> int:
        self.payloads.append(Payload(data, element, shape, alignment))
        return len(self.payloads) - 1

    def _once(self, value: object) -> Node:
        """Stores an object once, however often it appears."""
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        if not (node := self._library_value(value)):
            node = ["object", len(self.foreign)]
            self.foreign.append(value)
        self._seen[id(value)] = (len(self._seen), value)
        return ["first", node]

    def _library_value(self, value: object) -> Node:
        refuse_encrypted(value)
        library = str(type(value).__module__).partition(".")[0]
        if library == "torch" and "torch" in sys.modules:
            if not (self._attributes and packing.tensors.is_more_than_data(value)):
                return packing.tensors.write(self, value)
        elif library == "numpy":
            return packing.arrays.write(self, value)
        elif self._models_by_name and is_crypten_model(value):
            return ["model", self.node(model_state.state_of(value))]
        return None

    def _str(self, value: str) -> Node:
        # JSON would fuse two adjacent surrogates into one character.
        if len(value) <= _MAX_INLINE_TEXT and (value.isascii() or not _SURROGATE.search(value)):
            return value
        return ["str", self.payload(value.encode("utf-8", "surrogatepass"))]

    def _collection(self, value: Collection[Any]) -> Node:
        tag = type(value).__name__
        # The order of strings in a set changes with the process; the packed bytes should not.
        if tag.endswith("set") and set(map(type, value)) in ({str}, {bytes}):
            value = sorted(value)
        elif len(value) >= _MIN_NUMBER_RUN and self._depth < MAX_DEPTH:
            kinds = set(map(type, value))
            if kinds in ({int}, {float}):
                code, element = ("q", "int64") if int in kinds else ("d", "float64")
                with suppress(OverflowError):
                    data = memoryview(array(code, value)).cast("B")
                    return ["numbers", tag, element, self.payload(data, element, [len(value)], 8)]
        return [tag, *self.nodes(value)]

"""The ways in and out of the packed format."""

from collections.abc import Callable
from typing import Any

from mpcpack import packing
from mpcpack.errors import PackError, blaming
from mpcpack.packing import memory
from mpcpack.packing.container import Chunk, Container, too_deep, write_container
from mpcpack.packing.model_state import PendingModels
from mpcpack.packing.reading import Reader
from mpcpack.packing.writing import Writer

Packed = bytes | bytearray | memoryview
Pickler = Callable[[object], bytes]
Unpickler = Callable[[bytes], object]

_VALUES = "values"
_READ_WITH = {_VALUES: "unpack_values()", "model": "unpack_model()", "shares": "load_shares()"}


def pack_values(values: object) -> bytes:
    """Packs tensors, arrays, plain Python values, CrypTen models and containers of them.

    The result is a safetensors file with a checksum. Other objects are pickled with dill, and
    then unpack only with `allow_pickle=True`. Anything encrypted is a TypeError.
    """
    return memory.join(pack_chunks(values))


def unpack_values(packed: Packed, model: Any = None, *, allow_pickle: bool = False) -> Any:
    """Gives back what `pack_values` was given.

    A packed CrypTen model's weights are loaded into `model`, which takes its place in the result;
    for several models, pass a list. `allow_pickle=True` lets the bytes run any code, so it is
    for bytes that you trust. Damaged bytes, or a model that does not fit, raise PackError.
    """
    return _unpack(packed, _VALUES, packing.pickling.loads if allow_pickle else None, model)


def pack_chunks(values: object, *, pickler: Pickler | None = None) -> list[Chunk]:
    """`pack_values` without the copy: send the chunks in order before `values` next changes.

    `pickler`, if given, is called at most once, with a list of the CrypTen models and other
    objects that have no native form, and of the Parameters and the tensors with attributes. It
    should call `refuse_encrypted` on all that it meets.
    """
    writer = Writer(models_by_name=pickler is None, attributes=pickler is not None)
    return _pack(values, _VALUES, pickler or (lambda rest: packing.pickling.dumps(rest)), writer)


def unpack_buffer(buffer: Any, *, unpickler: Unpickler | None = None) -> Any:
    """`unpack_values` without the copy: large tensors stay in `buffer`, which is theirs now.

    `unpickler` undoes the `pickler` of `pack_chunks`. Without one, pickles are refused.
    """
    return _unpack(buffer, _VALUES, unpickler, lend=True)


def pack_document(kind: str, values: object) -> bytes:
    """Packs one of mpcpack's own stored formats. These never hold a pickle."""
    writer = Writer(models_by_name=False, attributes=False)
    return memory.join(_pack(values, kind, _refuse_pickle, writer))


def unpack_document(packed: Packed, kind: str) -> Any:
    return _unpack(packed, kind, None)


def document_kind(packed: Packed) -> str:
    """The kind that the header declares. The rest of the bytes are neither needed nor checked."""
    return Container(packed).kind


def _pack(values: object, kind: str, pickler: Pickler, writer: Writer) -> list[Chunk]:
    try:
        structure = writer.node(values)
    except RecursionError:
        raise too_deep() from None
    if writer.foreign:
        # One pickle for all of them keeps what they share, such as their class, shared.
        index = writer.payload(pickler(writer.foreign))
        structure = ["pickled", index, _type_names(writer.foreign), structure]
    return write_container(kind, structure, writer.payloads)


def _unpack(
    packed: Any, kind: str, unpickler: Unpickler | None, model: Any = None, *, lend: bool = False
) -> Any:
    container = Container(packed)
    structure = container.open()
    if container.kind != kind:
        reader = _READ_WITH.get(container.kind)
        raise PackError(
            f"These bytes hold packed {container.kind[:40]!r}, not {kind!r}."
            + (f" Read them with mpcpack.{reader}." if reader else "")
        )
    foreign: Any = []
    if type(structure) is list and len(structure) == 4 and structure[0] == "pickled":
        _, index, names, structure = structure
        if unpickler is None:
            raise PackError(
                f"These bytes hold a pickled object ({names!r:.200}), and unpickling can run any "
                "code. If you trust their source, call unpack_values(packed, allow_pickle=True)."
            )
        foreign = unpickler(bytes(container.take(index)))

    models = PendingModels(model)
    with blaming("The packed value"):
        values = Reader(container, foreign, models, lend=lend).value(structure)
    container.expect_all_taken()
    models.load()
    return values


def _type_names(objects: Any) -> str:
    return ", ".join(list(dict.fromkeys(type(obj).__name__ for obj in objects))[:5])


def _refuse_pickle(objects: object) -> bytes:
    raise TypeError(
        f"Cannot store {_type_names(objects)} here. Use tensors, arrays, numbers, strings, bytes "
        "and tuples, lists, dicts or sets of them."
    )

"""Functions and objects between a caller and its own ranks, which trust each other.

This uses cloudpickle. Functions of one script keep sharing their globals under it, and a script's
`import package.submodule` is repeated on the rank; dill does neither.
"""

import io
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from mpcpack._by_value import ByValuePickler
from mpcpack.compat.parties import registrations
from mpcpack.packing.values import pack_chunks, pack_values, unpack_buffer, unpack_values
from mpcpack.runtime.shipping.decorators import recipe_for
from mpcpack.runtime.shipping.importable import travels_by_value
from mpcpack.runtime.shipping.unpicklable import culprit


class PerRank:
    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values

    def __repr__(self) -> str:
        return f"per_rank(<{len(self.values)} values>)"


def per_rank(*values: Any) -> Any:
    """An argument of which rank r gets `values[r]`. The other values never reach that rank."""
    return PerRank(values)


@dataclass(frozen=True)
class Shipment:
    """A pickled call, and the classes that travel in it by value."""

    pickled: bytes
    classes: list[type]


class _End:
    """Follows a rank's own value, to tell the pickler where that ends."""


class _Miscount(ValueError):
    pass


def _first(value: Any, end: object) -> Any:
    return value


class _Pickler(ByValuePickler):
    def reducer_override(self, obj: Any) -> Any:
        if (recipe := recipe_for(obj)) is not None:
            return recipe
        torch = sys.modules.get("torch")
        is_plain = torch is not None and type(obj) is torch.Tensor and not vars(obj)
        if is_plain and not (obj.is_meta or obj.is_nested):
            return unpack_values, (pack_values(obj),)
        return super().reducer_override(obj)


class _CallPickler(_Pickler):
    def __init__(self, file: io.BytesIO, rank: int, world_size: int) -> None:
        super().__init__(file)
        self._rank, self._world_size = rank, world_size
        self._seen_modules: set[int] = set()
        self._open_per_ranks = 0
        self.depends_on_rank = False
        self.classes: list[type] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is PerRank:
            if len(obj.values) != self._world_size:
                raise _Miscount(
                    f"per_rank got {len(obj.values)} values for {self._world_size} parties. "
                    "Give one for each rank, None where a rank has nothing."
                )
            self.depends_on_rank = True
            self._open_per_ranks += 1
            return _first, (obj.values[self._rank], _End())
        if type(obj) is _End:
            self._open_per_ranks -= 1
        if self._open_per_ranks and "torch.utils.data" in sys.modules:
            from mpcpack.runtime.shipping.subsets import reduce_subset

            if (reduced := reduce_subset(obj)) is not NotImplemented:
                return reduced
        module = obj if isinstance(obj, ModuleType) else None
        if isinstance(obj, FunctionType | type):
            module = sys.modules.get(obj.__module__)  # in a rank, a test's is not a real one
        if module is not None and id(module) not in self._seen_modules:
            self._seen_modules.add(id(module))
            if travels_by_value(module):
                self.take_along(module.__name__)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            self.classes.append(obj)
        return reduced


def _ship(value: Any, rank: int, world_size: int) -> tuple[Shipment, bool]:
    file = io.BytesIO()
    with closing(_CallPickler(file, rank, world_size)) as pickler:
        pickler.dump(value)
        pickler.dump(list(pickler.classes))
    return Shipment(file.getvalue(), pickler.classes), pickler.depends_on_rank


def why_it_cannot_travel(value: Any, world_size: int) -> Exception | None:
    for rank in range(world_size):
        try:
            if not _ship(value, rank, world_size)[1]:
                break
        except _Miscount as error:
            raise ValueError(*error.args) from None
        except Exception as error:
            return error
    return None


def require_callable(fn: object) -> None:
    if not callable(fn):
        raise TypeError(
            f"Expected a function to run, not {type(fn).__name__}. "
            "Pass the function and then its arguments: launch(fn, x), not launch(fn(x))."
        )


def ship_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    ranks: Sequence[int],
    world_size: int,
) -> list[Shipment]:
    """The call as each of `ranks` gets it."""
    # A registered class that cannot travel need not stop a job that may never use it.
    entries = [one for one in registrations() if why_it_cannot_travel(one, world_size) is None]
    call = (fn, args, kwargs, entries)
    try:
        first, depends_on_rank = _ship(call, ranks[0], world_size)
        others = (
            _ship(call, rank, world_size)[0] if depends_on_rank else first for rank in ranks[1:]
        )
        return [first, *others]
    except Exception:
        found = culprit(fn, args, kwargs, lambda part: why_it_cannot_travel(part, world_size))
        if found is None:
            raise
        name, cause = found
        raise TypeError(
            f"Could not send {name} to the parties: {str(cause).rstrip('.')}. "
            "Pass plain values, and make this one inside the function."
        ) from cause


def open_call(pickled: Any) -> tuple[Any, list[type]]:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    return unpickler.load(), unpickler.load()


@contextmanager
def known_by_name(classes: list[type]) -> Iterator[None]:
    """Lets pickle find the caller's classes in a rank, as `torch.save(model)` needs it to."""
    stand_ins: dict[str, ModuleType] = {}
    for cls in classes:
        home = cls.__module__
        if cls.__qualname__.isidentifier() and (home == "__main__" or home not in sys.modules):
            setattr(stand_ins.setdefault(home, _StandIn(home)), cls.__qualname__, cls)
    main = sys.modules["__main__"]
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]
        sys.modules["__main__"] = main


class _StandIn(ModuleType):
    """Gives way to the real module as soon as the job wants anything else from it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self.__name__ == "__main__":
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), name)


def pack_reply(value: Any, classes: list[type]) -> list[Any]:
    """Packs what a rank sends back. The caller's classes go by number, so it gets its own."""

    def dumps(objects: object) -> bytes:
        numbers = {id(cls): number for number, cls in enumerate(classes)}

        class ReplyPickler(_Pickler):
            def persistent_id(self, obj: Any) -> int | None:
                return numbers.get(id(obj))

        file = io.BytesIO()
        ReplyPickler(file).dump(objects)
        return file.getvalue()

    # Many jobs return nothing, and a container would be a fifth of a small job's time.
    return [] if value is None else pack_chunks(value, pickler=dumps)


def unpack_reply(body: Any, classes: list[type]) -> Any:
    def loads(pickled: bytes) -> object:
        class ReplyUnpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> type:
                return classes[number]

        return ReplyUnpickler(io.BytesIO(pickled)).load()

    return unpack_buffer(body, unpickler=loads) if len(body) else None

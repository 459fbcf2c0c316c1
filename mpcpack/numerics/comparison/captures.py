"""Finds values inside containers and functions, and makes copies with those values replaced."""

import dataclasses
import dis
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from copy import copy as shallow_copy
from functools import partial
from typing import Any

from mpcpack.runtime.shipping.calls import PerRank
from mpcpack.wire.sites import is_library_file

Swap = Callable[[Any], Any]


def _fields(record: Any) -> dict[str, Any] | None:
    """What a dataclass or namespace holds. None for other values, a model included."""
    if isinstance(record, types.SimpleNamespace):
        return vars(record)
    if not dataclasses.is_dataclass(record) or callable(record) or isinstance(record, PerRank):
        return None
    names = [field.name for field in dataclasses.fields(record)]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def map_leaves(swap: Swap, tree: Any) -> Any:
    """Applies `swap` to everything inside nested lists, tuples, dicts and dataclasses."""
    if isinstance(tree, dict):
        mapped: Any = shallow_copy(tree) if isinstance(tree, OrderedDict | defaultdict) else {}
        for key, value in tree.items():
            mapped[key] = map_leaves(swap, value)
        return mapped
    if isinstance(tree, list):
        return [map_leaves(swap, value) for value in tree]
    if isinstance(tree, tuple):
        items = [map_leaves(swap, value) for value in tree]
        return tree._make(items) if hasattr(tree, "_make") else tuple(items)
    if (fields := _fields(tree)) is None:
        return swap(tree)
    record = shallow_copy(tree)
    for name, value in fields.items():
        object.__setattr__(record, name, map_leaves(swap, value))  # it may be frozen
    return record


def named_leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The leaves that `map_leaves` visits, in its order, each with the path that reaches it."""
    if isinstance(tree, dict | list | tuple):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from named_leaves(value, f"{name}[{key!r}]")
    elif (fields := _fields(tree)) is not None:
        for key, value in fields.items():
            yield from named_leaves(value, f"{name}.{key}")
    else:
        yield name, tree


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has no value yet
        return None


def rebind(swap: Swap, fn: Any, _entered: tuple[Any, ...] = ()) -> Any:
    """`fn` with `swap` applied to it and to what it refers to; `fn` itself if nothing changes."""
    if any(fn is outer for outer in _entered):
        return fn
    changed = False

    def inner(value: Any) -> Any:
        nonlocal changed
        replacement = rebind(swap, value, (*_entered, fn))
        changed |= replacement is not value
        return replacement

    copy: Any
    if isinstance(fn, partial):
        keywords = {name: inner(value) for name, value in fn.keywords.items()}
        copy = partial(inner(fn.func), *map(inner, fn.args), **keywords)
    elif isinstance(fn, types.MethodType):
        copy = types.MethodType(fn.__func__, inner(fn.__self__))
    elif isinstance(fn, types.FunctionType) and not is_library_file(fn.__code__.co_filename):
        copy = _rebound_function(fn, inner)
    else:
        return swap(fn)
    return copy if changed else fn


def _rebound_function(fn: types.FunctionType, swap: Swap) -> types.FunctionType:
    names = sorted(set(_global_names(fn.__code__)) & fn.__globals__.keys())
    swapped = {name: swap(fn.__globals__[name]) for name in names}
    same_globals = all(value is fn.__globals__[name] for name, value in swapped.items())
    cells = []
    for cell in fn.__closure__ or ():
        value = swap(contents := _cell_contents(cell))
        cells.append(cell if value is contents else types.CellType(value))
    copy = types.FunctionType(
        fn.__code__,
        fn.__globals__ if same_globals else fn.__globals__ | swapped,
        fn.__name__,
        tuple(map(swap, fn.__defaults__ or ())),
        tuple(cells),
    )
    copy.__kwdefaults__ = {name: swap(value) for name, value in (fn.__kwdefaults__ or {}).items()}
    return copy

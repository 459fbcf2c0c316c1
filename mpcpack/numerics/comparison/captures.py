"""Finds values inside containers and functions, and makes copies with those values replaced."""

import types
from collections.abc import Callable
from functools import partial
from typing import Any

from mpcpack._scopes import contents
from mpcpack.packing import nested
from mpcpack.runtime.shipping.unpicklable import globals_of
from mpcpack.wire.sites import is_library_file

Swap = Callable[[Any], Any]


map_leaves = partial(nested.map_leaves, records=True)


def named_leaves(tree: Any, name: str) -> list[tuple[str, Any]]:
    """The leaves that `map_leaves` visits, in its order, each with the path that reaches it."""

    def inside(path: str, node: Any, key: Any) -> str:
        return f"{path}[{key!r}]" if isinstance(node, dict | list | tuple) else f"{path}.{key}"

    found: list[tuple[str, Any]] = []
    nested.map_located(lambda leaf, at: found.append((at, leaf)), tree, name, inside, records=True)
    return found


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
    swapped = {name: swap(value) for name, value in sorted(globals_of(fn).items())}
    same_globals = all(value is fn.__globals__[name] for name, value in swapped.items())
    cells = []
    for cell in fn.__closure__ or ():
        value = swap(held := contents(cell))
        cells.append(cell if value is held else types.CellType(value))
    copy = types.FunctionType(
        fn.__code__,
        fn.__globals__ if same_globals else fn.__globals__ | swapped,
        fn.__name__,
        tuple(map(swap, fn.__defaults__ or ())),
        tuple(cells),
    )
    copy.__kwdefaults__ = {name: swap(value) for name, value in (fn.__kwdefaults__ or {}).items()}
    return copy

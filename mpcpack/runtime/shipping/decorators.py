"""Recipes for pickling what common decorators leave around a function."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from functools import lru_cache, partial, reduce, singledispatch, update_wrapper
from pkgutil import resolve_name
from types import FunctionType, ModuleType
from typing import Any

from mpcpack.runtime.shipping.importable import import_path, travels_by_value

_CACHED_FUNCTION = type(lru_cache(print))
_GENERATOR_CONTEXT = contextlib._GeneratorContextManager
_DISPATCHER_CODE = singledispatch(print).__code__  # type: ignore[attr-defined]


def recipe_for(obj: Any) -> Any:
    """What `__reduce__` should give for `obj`, or None if it is not a decorator's."""
    kind = type(obj)
    if kind is _CACHED_FUNCTION and _is_own(obj):
        return _cached, (obj.__wrapped__, obj.cache_parameters())
    if kind is FunctionType and obj.__code__ is _DISPATCHER_CODE and _is_own(obj):
        cases = dict(obj.registry)  # as state, since a case may call the dispatcher
        return singledispatch, (_unfinished,), (obj.__wrapped__, cases), None, None, _finish
    if kind is _GENERATOR_CONTEXT and hasattr(obj, "func"):  # it forgets its call when entered
        return _called, (_factory_of(obj.func), obj.args, obj.kwds)
    if kind.__module__ == "unittest.mock" and kind.__name__ in ("_patch", "_patch_dict"):
        return object.__new__, (kind,), {**vars(obj), **_target_by_name(obj)}
    return None


def _is_own(function: Any) -> bool:
    """Whether a rank would not find this by its name."""
    module = sys.modules.get(function.__module__)
    if module is None or module.__name__ == "__main__" or "<locals>" in function.__qualname__:
        return True
    return travels_by_value(module)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _unfinished() -> None:
    pass


def _finish(dispatcher: Any, state: tuple[Any, dict[type, Any]]) -> None:
    update_wrapper(dispatcher, state[0])
    for cls, function in state[1].items():
        dispatcher.register(cls, function)


def _called(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _factory_of(generator: Any) -> Any:
    """Prefers the one in the generator's module: a copy would act on copies of its globals."""
    with contextlib.suppress(KeyError, AttributeError):
        module = sys.modules[generator.__module__]
        named: Any = reduce(getattr, generator.__qualname__.split("."), module)
        if named.__wrapped__ is generator and not inspect.ismethod(named):
            return named
    return contextlib.contextmanager(generator)


def _target_by_name(patch: Any) -> dict[str, Any]:
    """A `mock.patch` must change the rank's own os.environ or registry, and not a copy of ours."""
    is_dict = hasattr(patch, "in_dict")
    if not is_dict and isinstance(patch.getter, partial):
        return {}  # it has a name already
    target = patch.in_dict if is_dict else patch.getter()
    if isinstance(target, str | type | ModuleType) or (path := import_path(target)) is None:
        return {}
    name = ":".join(path)
    return {"in_dict": name} if is_dict else {"getter": partial(resolve_name, name)}

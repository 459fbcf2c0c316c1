"""Finds the part of a call that cannot be pickled, by a name that its author would know."""

from collections.abc import Callable, Iterator, Sequence
from dis import get_instructions
from types import FunctionType, MethodType
from typing import Any

from _mpcpack_hook import nested_code
from mpcpack._scopes import contents

Part = tuple[str, Any]


def culprit(
    fn: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    trouble: Callable[[Any], Exception | None],
) -> tuple[str, Exception] | None:
    seen: dict[int, Any] = {}

    def search(name: str, value: Any) -> tuple[str, Exception] | None:
        if id(value) in seen:
            return None
        seen[id(value)] = value
        if (cause := trouble(value)) is None:
            return None
        parts = list(_parts(value, is_job=value is fn))
        for part in parts:
            if found := search(*part):
                return found
        # A method that leads back to its class is not at fault for the class's other members.
        innocent = value is not fn and any(trouble(part) for _, part in parts)
        return None if innocent else (name, cause)

    for place, value in enumerate(args):
        if cause := trouble(value):
            return f"argument {place + 1}", cause
    for name, value in kwargs.items():
        if cause := trouble(value):
            return f"the argument {name!r}", cause
    return search("the function", fn)


def _parts(value: Any, *, is_job: bool) -> Iterator[Part]:
    if isinstance(value, FunctionType):
        user = "the function" if is_job else f"{value.__qualname__}()"
        for name, used in used_by(value):
            yield f"{name!r}, which {user} uses,", used
    elif isinstance(value, MethodType):
        yield from _attributes(value.__self__)
        yield value.__qualname__, value.__func__
        yield "self", type(value.__self__)
    elif isinstance(value, type):
        for name, member in vars(value).items():
            if not name.startswith("__") or isinstance(member, FunctionType):
                yield f"{value.__name__}.{name}", getattr(member, "__func__", member)
        yield from ((base.__name__, base) for base in value.__bases__)
    elif is_job:
        yield from _attributes(value)


def _attributes(instance: Any) -> Iterator[Part]:
    if not isinstance(instance, type):
        for name, value in getattr(instance, "__dict__", {}).items():
            yield f"self.{name}", value


def used_by(function: FunctionType) -> Iterator[Part]:
    yield from globals_of(function).items()
    held = map(contents, function.__closure__ or ())
    yield from zip(function.__code__.co_freevars, held, strict=True)


def globals_of(function: FunctionType) -> dict[str, Any]:
    """The global variables that a function, or any code inside it, reads."""
    steps = (step for code in nested_code(function.__code__) for step in get_instructions(code))
    names = (step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    return {name: function.__globals__[name] for name in names if name in function.__globals__}

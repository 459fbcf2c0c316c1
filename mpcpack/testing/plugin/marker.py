"""What the mpc markers on a test, its class and its module add up to."""

import inspect
import os
import re
import unittest
from collections.abc import Mapping
from typing import Any, NamedTuple

import pytest

from mpcpack.compat.settings import flatten
from mpcpack.runtime.options import OPTION_NAMES, Options, parse_options, refuse_unknown
from mpcpack.testing.defaults import body_of, laid_over
from mpcpack.testing.plugin.flags import SETTINGS
from mpcpack.wire.conditions import is_number

_LIMITS = {"max_rounds": "rounds", "max_bytes": "bytes"}
_NAMES = (*OPTION_NAMES, "fresh", *_LIMITS)
_PARAMETER = "_mpc_{}"


class Plan(NamedTuple):
    options: Options
    fresh: bool
    limits: dict[str, int]  # "rounds" or "bytes" -> the most that the test may take
    inline_rank: int | None


def _merged(marks: list[pytest.Mark]) -> dict[str, Any]:
    """Later marks win. A positional argument is the world size."""
    given: dict[str, Any] = {}
    for mark in marks:
        if len(mark.args) > 1 or (mark.args and "world_size" in mark.kwargs):
            raise TypeError("Name the options: @pytest.mark.mpc(world_size=3, provider='TTP').")
        given.update(zip(["world_size"], mark.args, strict=False), **mark.kwargs)
    return given


def _marks(node: pytest.Function) -> list[pytest.Mark]:
    # A node lists the marks of its base classes first, and those of its parameters last.
    return [mark for each in node.listchain() for mark in each.own_markers if mark.name == "mpc"]


def _is_list_of_choices(name: str, value: Any) -> bool:
    if not isinstance(value, list | tuple | range):
        return False
    if name == "faults":  # several faults strike one test; several lists of them make several
        return bool(value) and all(isinstance(entry, list | tuple) for entry in value)
    return not (name == "network" and len(value) == 2 and all(map(is_number, value)))


def _label(name: str, value: Any, place: int) -> str:
    if name == "world_size":
        return "1party" if value == 1 else f"{value}parties"
    if name == "config" and isinstance(value, Mapping):
        changes = (f"{key.rpartition('.')[2]}_{each}" for key, each in flatten(value))
        return "-".join(changes) or "default"
    if isinstance(value, str | os.PathLike):
        return os.path.basename(value)
    if isinstance(value, bool):
        return name if value else f"no_{name}"
    if value is None:
        return f"no_{name}"
    return f"{name}{value if is_number(value) else place}"


def expand_lists(metafunc: pytest.Metafunc) -> None:
    """Makes one test for each value. `complaint_about` reports whatever is wrong with them."""
    try:
        given = _merged(_marks(metafunc.definition))
    except TypeError:
        return
    for name in _NAMES:
        values = given.get(name, ())
        if _is_list_of_choices(name, values) and len(values):
            labels = [_label(name, value, place) for place, value in enumerate(values)]
            metafunc.fixturenames.append(_PARAMETER.format(name))
            metafunc.parametrize(_PARAMETER.format(name), list(values), ids=labels)


def marked_options(item: pytest.Function) -> dict[str, Any]:
    given = _merged(_marks(item))
    refuse_unknown(given, _NAMES)
    chosen = item.callspec.params if hasattr(item, "callspec") else {}
    for name, value in given.items():
        if not _is_list_of_choices(name, value):
            continue
        if not len(value):
            raise ValueError(f"{name} is an empty list, which would run no test.")
        if _PARAMETER.format(name) not in chosen:
            raise ValueError(
                f"{name} must be a single value here. A list works only in the marker of a "
                "function, class or module that pytest can parametrize, not in unittest classes."
            )
        given[name] = chosen[_PARAMETER.format(name)]
    return given


def plan_for(item: pytest.Function, given: dict[str, Any]) -> Plan:
    settings = item.config.stash[SETTINGS]
    values = laid_over(settings.defaults, given)
    if is_number(values["timeout"]) and values["timeout"] == 0:
        values["timeout"] = None
    if not isinstance(fresh := values.pop("fresh", False), bool):
        raise TypeError(f"fresh must be True or False, not {fresh!r}")
    limits = {}
    for option, quantity in _LIMITS.items():
        if (most := values.pop(option, None)) is not None:
            if not (is_number(most) and most >= 0):
                raise ValueError(f"{option} must be a number, 0 or more, not {most!r}")
            limits[quantity] = most
    options, inline = parse_options(values.pop("world_size", 2), values), settings.inline_rank
    is_unfit = inline is None or why_not_inline(inline, options)
    return Plan(options, fresh, limits, None if is_unfit else inline)


def why_not_inline(rank: int, options: Options) -> str | None:
    if rank >= options.world_size:
        return f"its world size is {options.world_size}"
    for fault in options.faults:
        if fault.kind == "kill" and fault.rank == rank:
            return "a fault kills that rank"
        if fault.kind == "stall" and fault.seconds is None:
            return "only a timeout ends its stall"
    return None


def _refuse_unfit(item: pytest.Function) -> None:
    if item.cls is not None and issubclass(item.cls, unittest.TestCase):
        from mpcpack.testing.case import MultiProcessTestCase

        if not issubclass(item.cls, MultiProcessTestCase):
            raise TypeError(
                "A plain unittest.TestCase would run in the test process alone. "
                "Derive the class from mpcpack.testing.MultiProcessTestCase."
            )
    if "parties" in item.fixturenames:
        return
    if inspect.iscoroutinefunction(body_of(item.obj)):
        raise TypeError("An async test cannot run on ranks. Call asyncio.run() in a plain test.")


def complaint_about(item: pytest.Function) -> str | None:
    try:
        _refuse_unfit(item)
        plan_for(item, marked_options(item))
    except (TypeError, ValueError, OSError) as error:
        test = re.sub(r"\[.*", "", item.nodeid)
        return f"In @pytest.mark.mpc on {test}: {error}"
    return None

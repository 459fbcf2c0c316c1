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
from mpcpack.testing.budget import checked_limits
from mpcpack.testing.case import MultiProcessTestCase
from mpcpack.testing.defaults import body_of, laid_over
from mpcpack.testing.plugin.flags import SETTINGS
from mpcpack.wire.conditions import is_number

_LIMITS = "max_rounds", "max_bytes"
_NAMES = (*OPTION_NAMES, "fresh", *_LIMITS)


class Plan(NamedTuple):
    options: Options
    fresh: bool
    limits: dict[str, int]  # "rounds" or "bytes" -> the most that the test may take
    inline_rank: int | None = None


def _merged(node: pytest.Function) -> dict[str, Any]:
    """A node lists the marks of its base classes first, and those of its parameters last."""
    given: dict[str, Any] = {}
    for mark in (one for each in node.listchain() for one in each.own_markers if one.name == "mpc"):
        if len(mark.args) > 1 or (mark.args and "world_size" in mark.kwargs):
            raise TypeError("Name the options: @pytest.mark.mpc(world_size=3, provider='TTP').")
        given.update(zip(["world_size"], mark.args, strict=False), **mark.kwargs)
    return given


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
    if value is None or isinstance(value, bool):
        return name if value else f"no_{name}"
    return f"{name}{value if is_number(value) else place}"


def expand_lists(metafunc: pytest.Metafunc) -> None:
    """Makes one test for each value. `complaint_about` reports whatever is wrong with them."""
    try:
        given = _merged(metafunc.definition)
    except TypeError:
        return
    for name in _NAMES:
        values = given.get(name, ())
        if _is_list_of_choices(name, values) and len(values):
            # Each test gets its value in a marker of its own, which is closer than the list's.
            tests = [
                pytest.param(x, id=_label(name, x, place), marks=pytest.mark.mpc(**{name: x}))
                for place, x in enumerate(values)
            ]
            metafunc.fixturenames.append(f"_mpc_{name}")
            metafunc.parametrize(f"_mpc_{name}", tests)


def marked_options(item: pytest.Function) -> dict[str, Any]:
    refuse_unknown(given := _merged(item), _NAMES)
    for name, value in given.items():
        if _is_list_of_choices(name, value):
            raise ValueError(
                f"{name} must be a single value here. A list works only in the marker of a "
                "function, class or module that pytest can parametrize, not in unittest classes."
                if len(value)
                else f"{name} is an empty list, which would run no test."
            )
    return given


def plan_for(given: dict[str, Any]) -> Plan:
    values = dict(given)
    if is_number(values["timeout"]) and values["timeout"] == 0:
        values["timeout"] = None
    if not isinstance(fresh := values.pop("fresh", False), bool):
        raise TypeError(f"fresh must be True or False, not {fresh!r}")
    limits = checked_limits("max_", *(values.pop(name, None) for name in _LIMITS))
    return Plan(parse_options(values.pop("world_size", 2), values), fresh, limits)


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
    cls = item.cls or object
    if issubclass(cls, unittest.TestCase) and not issubclass(cls, MultiProcessTestCase):
        raise TypeError(
            "A plain unittest.TestCase would run in the test process alone. "
            "Derive the class from mpcpack.testing.MultiProcessTestCase."
        )
    if "parties" not in item.fixturenames and inspect.iscoroutinefunction(body_of(item.obj)):
        raise TypeError("An async test cannot run on ranks. Call asyncio.run() in a plain test.")


def complaint_about(item: pytest.Function) -> str | None:
    try:
        _refuse_unfit(item)
        plan_for(laid_over(item.config.stash[SETTINGS].defaults, marked_options(item)))
    except (TypeError, ValueError, OSError) as error:
        test = re.sub(r"\[.*", "", item.nodeid)
        return f"In @pytest.mark.mpc on {test}: {error}"
    return None

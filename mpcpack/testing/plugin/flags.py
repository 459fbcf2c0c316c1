"""The --mpc-* options and their ini equivalents."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from mpcpack.testing.defaults import TIMEOUT

_MAX_IDLE = 12


class Flags(NamedTuple):
    defaults: dict[str, Any]  # launch options that a marker overrides
    seed: int
    max_idle: int
    inline_rank: int | None
    check_ranges: bool
    show_cost: bool
    cost_save: Path | None
    cost_compare: Path | None


SETTINGS = pytest.StashKey[Flags]()
ITEM = pytest.StashKey[Any]()  # the test that is running, or that ran last

_VALUES: dict[str, tuple[Any, str, str]] = {
    "world_size": (int, "N", "parties in a test whose marker does not say (default: 2)"),
    "provider": (str, "TTP|2PC|TFP", "provider in a test whose marker does not say"),
    "engine": (str, "native|crypten", "engine in a test whose marker does not say"),
    "transport": (str, "gloo|shm", "transport in a test whose marker does not say (default: gloo)"),
    "timeout": (float, "SECONDS", f"time limit of an MPC test; 0 for none (default: {TIMEOUT})"),
    "seed": (int, "N", "replay the run that printed this seed (default: a new one)"),
    "max_idle": (int, "N", f"idle rank processes that a worker keeps warm (default: {_MAX_IDLE})"),
    "inline_rank": (int, "R", "run rank R in the pytest process, for debuggers and profilers"),
    "cost_save": (str, "FILE", "write the rounds and bytes of the tests that pass to FILE"),
    "cost_compare": (str, "FILE", "fail tests that take more rounds or bytes than FILE records"),
}
_INI_TYPES: dict[type, Any] = {int: "int", float: "float", str: "string"}
_SWITCHES = {
    "cost": "list the rounds and bytes of the costliest MPC tests; all of them with -v",
    "check_ranges": "fail tests in which a value leaves the range that its operation can handle",
    "no_check_overflow": "do not fail tests in which a result overflows the ring",
}


def flag(name: str) -> str:
    return f"--mpc-{name.replace('_', '-')}"


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("mpc", "secure multi-party computation (mpcpack)")
    for name, (kind, metavar, text) in _VALUES.items():
        group.addoption(flag(name), type=kind, metavar=metavar, help=text)
        parser.addini(f"mpc_{name}", text, type=_INI_TYPES[kind], default=None)
    for name, text in _SWITCHES.items():
        group.addoption(flag(name), action="store_true", help=text)
        parser.addini(f"mpc_{name}", text, type="bool", default=False)


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(f"mpc_{name}")
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"The setting mpc_{name} is not valid: {error}") from None


def _value(config: pytest.Config, name: str) -> Any:
    given = config.getoption(f"mpc_{name}")
    return _ini(config, name) if given is None else given


def _is_on(config: pytest.Config, name: str) -> bool:
    return bool(config.getoption(f"mpc_{name}") or _ini(config, name))


def wants_inline_rank(config: pytest.Config) -> bool:
    """Also answers before the options have been parsed in full."""
    given = getattr(config.known_args_namespace, "mpc_inline_rank", None)
    return given is not None or _ini(config, "inline_rank") is not None


def _path(config: pytest.Config, name: str) -> Path | None:
    if not (text := _value(config, name)):
        return None
    from_flag = config.getoption(f"mpc_{name}") is not None
    return (config.invocation_params.dir if from_flag else config.rootpath) / text


def _defaults(config: pytest.Config) -> dict[str, Any]:
    names = ("world_size", "provider", "engine", "transport", "timeout")
    given = {name: value for name in names if (value := _value(config, name)) is not None}
    if given.get("timeout") == 0:
        given["timeout"] = None
    if "engine" in given:
        given["engine"] = given["engine"].lower()
    if _is_on(config, "no_check_overflow"):
        given["check_overflow"] = False
    for name, value in given.items():
        from mpcpack.runtime.options import parse_options

        try:
            parse_options(*((value, {}) if name == "world_size" else (2, {name: value})))
        except ValueError as error:
            raise pytest.UsageError(f"{flag(name)}: {error}") from None
    return {"timeout": TIMEOUT, **given}


def read(config: pytest.Config) -> Flags:
    seed = getattr(config, "workerinput", {}).get("mpc_seed", _value(config, "seed"))
    max_idle = _value(config, "max_idle")
    if max_idle is not None and max_idle < 0:
        raise pytest.UsageError(f"--mpc-max-idle must be 0 or more, not {max_idle}")
    inline_rank = _value(config, "inline_rank")
    if inline_rank is not None and inline_rank < 0:
        raise pytest.UsageError(f"--mpc-inline-rank must be 0 or more, not {inline_rank}")
    save, compare = _path(config, "cost_save"), _path(config, "cost_compare")
    if save and compare and save.resolve() == compare.resolve():
        compare = None  # saving over the record is how a higher cost is accepted
    return Flags(
        defaults=_defaults(config),
        seed=int.from_bytes(os.urandom(4), "little") if seed is None else seed,
        max_idle=_MAX_IDLE if max_idle is None else max_idle,
        inline_rank=inline_rank,
        check_ranges=_is_on(config, "check_ranges"),
        show_cost=_is_on(config, "cost"),
        cost_save=save,
        cost_compare=compare,
    )

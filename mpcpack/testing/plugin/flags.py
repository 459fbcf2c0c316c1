"""The --mpc-* options and their ini equivalents."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from mpcpack.testing.defaults import TIMEOUT

_MAX_IDLE = 12


class Settings(NamedTuple):
    defaults: dict[str, Any]  # launch options that a marker overrides
    seed: int
    max_idle: int
    check_ranges: bool
    show_cost: bool
    cost_save: Path | None
    cost_compare: Path | None


SETTINGS = pytest.StashKey[Settings]()

_VALUES = {
    "world_size": ("N", "parties in a test whose marker does not say (default: 2)"),
    "provider": ("TFP|TTP", "provider in a test whose marker does not say"),
    "transport": ("gloo|shm", "transport in a test whose marker does not say (default: gloo)"),
    "timeout": ("SECONDS", f"time limit of an MPC test; 0 for none (default: {TIMEOUT})"),
    "seed": ("N", "replay the run that printed this seed (default: a new one)"),
    "max_idle": ("N", f"idle rank processes that a worker keeps warm (default: {_MAX_IDLE})"),
    "cost_save": ("FILE", "write the rounds and bytes of the tests that pass to FILE"),
    "cost_compare": ("FILE", "fail tests that take more rounds or bytes than FILE records"),
}
_SWITCHES = {
    "cost": "list the rounds and bytes of the costliest MPC tests; all of them with -v",
    "check_ranges": "fail tests in which a value leaves the range that its operation can handle",
}


def _flag(name: str) -> str:
    return f"--mpc-{name.replace('_', '-')}"


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("mpc", "secure multi-party computation (mpcpack)")
    for name, (metavar, text) in _VALUES.items():
        group.addoption(_flag(name), metavar=metavar, help=text)
        parser.addini(f"mpc_{name}", text, default=None)
    for name, text in _SWITCHES.items():
        group.addoption(_flag(name), action="store_true", help=text)
        parser.addini(f"mpc_{name}", text, type="bool", default=False)


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(f"mpc_{name}")
    except TypeError:  # a [tool.pytest] table has real numbers, which pytest refuses for a string
        value = config.inicfg[f"mpc_{name}"]
        return str(getattr(value, "value", value))


def _value(config: pytest.Config, name: str, kind: Callable[[str], Any] = str) -> Any:
    given = config.getoption(f"mpc_{name}")
    source, text = (f"mpc_{name}", _ini(config, name)) if given is None else (_flag(name), given)
    if text is None or text == "":
        return None
    try:
        return kind(text)
    except ValueError:
        wanted = "an integer" if kind is int else "a number"
        raise pytest.UsageError(f"{source} must be {wanted}, not {text!r}") from None


def _path(config: pytest.Config, name: str) -> Path | None:
    if (text := _value(config, name)) is None:
        return None
    from_flag = config.getoption(f"mpc_{name}") is not None
    return (config.invocation_params.dir if from_flag else config.rootpath) / text


def _defaults(config: pytest.Config) -> dict[str, Any]:
    kinds: dict[str, Any] = {"world_size": int, "provider": str, "transport": str, "timeout": float}
    given = {
        name: value
        for name, kind in kinds.items()
        if (value := _value(config, name, kind)) is not None
    }
    if given.get("timeout") == 0:
        given["timeout"] = None
    for name, value in given.items():
        from mpcpack.runtime.options import parse_options

        try:
            parse_options(value if name == "world_size" else 2, {name: value})
        except ValueError as error:
            raise pytest.UsageError(f"{_flag(name)}: {error}") from None
    return {"timeout": TIMEOUT, **given}


def read(config: pytest.Config) -> Settings:
    seed = getattr(config, "workerinput", {}).get("mpc_seed", _value(config, "seed", int))
    max_idle = _value(config, "max_idle", int)
    return Settings(
        defaults=_defaults(config),
        seed=int.from_bytes(os.urandom(4), "little") if seed is None else seed,
        max_idle=_MAX_IDLE if max_idle is None else max_idle,
        check_ranges=config.getoption("mpc_check_ranges") or config.getini("mpc_check_ranges"),
        show_cost=config.getoption("mpc_cost") or config.getini("mpc_cost"),
        cost_save=_path(config, "cost_save"),
        cost_compare=_path(config, "cost_compare"),
    )

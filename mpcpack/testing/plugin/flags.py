"""The --mpc-* options and their ini equivalents."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from mpcpack.errors import explaining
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

_FLAGS: dict[str, tuple[Any, str, str]] = {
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
    "cost": (bool, "", "list the rounds and bytes of the costliest MPC tests; all of them with -v"),
    "check_ranges": (bool, "", "fail tests in which a value leaves its operation's range"),
    "no_check_overflow": (bool, "", "do not fail tests in which a result overflows the ring"),
}
_OPTIONS = "world_size", "provider", "engine", "transport", "timeout"


def _flag(name: str) -> str:
    return f"--mpc-{name.replace('_', '-')}"


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("mpc", "secure multi-party computation (mpcpack)")
    for name, (kind, metavar, text) in _FLAGS.items():
        form = {"action": "store_true"} if kind is bool else {"type": kind, "metavar": metavar}
        group.addoption(_flag(name), default=None, help=text, **form)
        parser.addini(f"mpc_{name}", text, None if kind is str else kind.__name__, default=None)


def value_of(config: pytest.Config, name: str) -> Any:
    """The flag's, or else the ini file's. It also answers before the options are parsed in full."""
    for parsed in (config.option, config.known_args_namespace):
        if (given := getattr(parsed, f"mpc_{name}", None)) is not None:
            return given
    try:
        return config.getini(f"mpc_{name}")
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"The setting mpc_{name} is not valid: {error}") from None


def _path(config: pytest.Config, name: str) -> Path | None:
    folder = config.invocation_params.dir if config.getoption(f"mpc_{name}") else config.rootpath
    return folder / text if (text := value_of(config, name)) else None


def _defaults(given: dict[str, Any]) -> dict[str, Any]:
    options = {name: given[name] for name in _OPTIONS if name in given}
    if options.get("timeout") == 0:
        options["timeout"] = None
    if "engine" in options:
        options["engine"] = options["engine"].lower()
    if given.get("no_check_overflow"):
        options["check_overflow"] = False
    for name, value in options.items():
        from mpcpack.runtime.options import parse_options

        with explaining(f"{_flag(name)}: ", ValueError, pytest.UsageError):
            parse_options(*((value, {}) if name == "world_size" else (2, {name: value})))
    return {"timeout": TIMEOUT, **options}


def read(config: pytest.Config) -> Flags:
    given = {name: value for name in _FLAGS if (value := value_of(config, name)) is not None}
    for name in ("max_idle", "inline_rank"):
        if given.get(name, 0) < 0:
            raise pytest.UsageError(f"{_flag(name)} must be 0 or more, not {given[name]}")
    save, compare = _path(config, "cost_save"), _path(config, "cost_compare")
    if save and compare and save.resolve() == compare.resolve():
        compare = None  # saving over the record is how a higher cost is accepted
    seed = given.get("seed", int.from_bytes(os.urandom(4), "little"))
    return Flags(
        defaults=_defaults(given),
        seed=getattr(config, "workerinput", {}).get("mpc_seed", seed),
        max_idle=given.get("max_idle", _MAX_IDLE),
        inline_rank=given.get("inline_rank"),
        check_ranges=given.get("check_ranges", False),
        show_cost=given.get("cost", False),
        cost_save=save,
        cost_compare=compare,
    )

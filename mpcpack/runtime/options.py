"""A job's options, checked before any process starts, and the CrypTen config that they make."""

import math
import numbers
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from mpcpack.compat.parties import config_snapshot
from mpcpack.compat.settings import CHOICES, Config, defaults, overlaid, read_changes
from mpcpack.wire.conditions import Fault, Network, as_faults, as_network, is_number

MAX_WORLD_SIZE = 16
ENGINES, PROVIDERS = CHOICES["mpc.engine"], CHOICES["mpc.provider"]
TRANSPORTS = ("gloo", "shm")


class _Checked(dict[str, Any]):
    """Overrides that have been read, and may hold a file's own keys."""


def _current() -> Config:
    return config_snapshot() if "crypten.config" in sys.modules else defaults()


def flat_overrides(config: Any) -> Config:
    """Checks a dotted or nested mapping, or a YAML file of either, against CrypTen's settings."""
    if not isinstance(config, Mapping | str | os.PathLike):
        raise TypeError(f"config must be like {{'encoder.precision_bits': 20}}, not {config!r}")
    if isinstance(config, _Checked):
        return config
    return _Checked(read_changes(config, _current()) if config else {})


def job_config(overrides: Mapping[str, Any], provider: str | None = None) -> Config:
    return overlaid(_current(), {**overrides, **({"mpc.provider": provider} if provider else {})})


@dataclass(frozen=True)
class Options:
    world_size: int = 2
    timeout: float | None = None
    seed: int | None = None
    provider: str | None = None
    engine: str = "native"
    config: Mapping[str, Any] = field(default_factory=dict)
    transport: str = "gloo"
    checks: bool = True
    check_overflow: bool = True
    network: Network | None = None
    faults: tuple[Fault, ...] = ()
    record: bool = False
    timeline: bool = field(default=False, kw_only=True)  # for --trace alone

    @property
    def is_watched(self) -> bool:
        """For overflow, which a damaged message would pass for."""
        is_damaged = any(fault.kind == "corrupt" for fault in self.faults)
        return self.checks and self.check_overflow and not is_damaged

    def crypten_config(self) -> dict[str, Any]:
        """The config of the job's ranks. CrypTen's own says TFP, so that is nobody's choice."""
        config = job_config({**self.config, "mpc.engine": self.engine}, self.provider)
        is_open = not (self.provider or "mpc.provider" in self.config)
        is_stock = is_open and config["mpc"]["provider"] == "TFP"
        if is_stock and self.engine == "native" and self.world_size > 1:
            return overlaid(config, {"mpc.provider": "TTP"})
        return config


OPTION_NAMES = tuple(option.name for option in fields(Options) if not option.kw_only)


def refuse_unknown(names: Iterable[str], known: Iterable[str], advice: str = "") -> None:
    known = sorted(known)
    for name in names:
        if name not in known:
            guess = get_close_matches(name, known, n=1)
            hint = f" Did you mean {guess[0]!r}?" if guess else advice
            raise TypeError(f"Unknown option {name!r}.{hint} The options are {', '.join(known)}.")


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def parse_options(world_size: int, given: Mapping[str, Any]) -> Options:
    """Checks the keyword options of a launcher. None stands for an option's default."""
    advice = " To pass a keyword to the function, use functools.partial or Parties.run."
    refuse_unknown(given, OPTION_NAMES, advice)
    values = {name: value for name, value in given.items() if value is not None}

    if not _is_integer(world_size):
        raise TypeError(f"world_size must be an integer, not {world_size!r}")
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise ValueError(f"world_size must be from 1 to {MAX_WORLD_SIZE}, not {world_size}")
    timeout = values.get("timeout", math.inf)
    if not (is_number(timeout) and timeout > 0):
        raise ValueError(f"timeout must be seconds above 0, or None, not {timeout!r}")
    if "seed" in values:
        if not _is_integer(values["seed"]):
            raise TypeError(f"seed must be an integer or None, not {values['seed']!r}")
        values["seed"] = int(values["seed"])
    if isinstance(values.get("provider"), str):
        values["provider"] = values["provider"].upper()
    for name, allowed in (("provider", PROVIDERS), ("engine", ENGINES), ("transport", TRANSPORTS)):
        if name in values and values[name] not in allowed:
            raise ValueError(
                f"{name} must be {' or '.join(map(repr, allowed))}, not {values[name]!r}"
            )
    for name in ("checks", "check_overflow", "record"):
        if name in values and not isinstance(values[name], bool):
            raise TypeError(f"{name} must be True or False, not {values[name]!r}")
    for name, parse in (("config", flat_overrides), ("network", as_network), ("faults", as_faults)):
        if name in values:
            values[name] = parse(values[name])

    config = values.get("config", {})
    for name in ("provider", "engine"):
        configured = config.get(f"mpc.{name}")
        if configured and values.get(name, configured) != configured:
            raise ValueError(f"{name} is {values[name]!r}, but config says {configured!r}")
    settings = job_config(config, values.get("provider"))["mpc"]
    options = Options(world_size=int(world_size), **{"engine": settings["engine"], **values})
    if settings["provider"] == "2PC" and (world_size, options.engine) != (2, "native"):
        raise ValueError(
            f'provider="2PC" is for two parties on the native engine, not for {world_size} on '
            f'{options.engine!r}. Use provider="TTP", which adds a dealer.'
        )
    for fault in options.faults:
        if fault.rank >= world_size:
            raise ValueError(f"{fault} names a rank that {world_size} parties do not have")
    return options

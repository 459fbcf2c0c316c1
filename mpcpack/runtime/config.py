"""The CrypTen config that a job runs under: the caller's current one, with the job's changes."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from mpcpack.compat.parties import config_snapshot
from mpcpack.compat.settings import Config, defaults, overlaid, read_changes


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

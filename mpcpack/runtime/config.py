"""The CrypTen config that a job runs under: the caller's current one, with the job's changes."""

import os
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from mpcpack.compat.parties import config_snapshot
from mpcpack.compat.settings import flatten, misspelling, overlaid, settings_in

PROVIDERS = ("TTP", "2PC", "TFP")


@cache
def _defaults() -> dict[str, Any]:
    """Read from CrypTen's file, so that the caller need not import it."""
    spec = find_spec("crypten")
    assert spec is not None and spec.origin is not None
    return yaml.safe_load((Path(spec.origin).parent.parent / "configs/default.yaml").read_bytes())


def _current() -> dict[str, Any]:
    return config_snapshot() if "crypten.config" in sys.modules else _defaults()


def _read_file(path: str | os.PathLike[str]) -> Any:
    try:
        return yaml.safe_load(Path(path).read_bytes())  # from bytes, YAML reads any BOM
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _checked(key: str, value: Any, known: Mapping[str, Any]) -> Any:
    if key not in known:
        endings = [name for name in known if name.endswith(f".{key}")]
        guess = endings or get_close_matches(key, known, n=1)
        hint = (
            f"Did you mean {guess[0]!r}?" if guess else "Keys look like 'encoder.precision_bits'."
        )
        raise ValueError(f"CrypTen has no setting {key!r}. {hint}")
    value = value.item() if hasattr(value, "item") else value
    if key == "mpc.provider" and value not in PROVIDERS:
        raise ValueError(f"mpc.provider must be 'TTP', '2PC' or 'TFP', not {value!r}")
    usual = dict(flatten(_defaults())).get(key)
    if usual is None and isinstance(value, str) and key.endswith("initial"):
        try:
            return float(value)  # YAML takes 1e-3 for a string
        except ValueError:
            raise ValueError(f"{key} must be a number or null, not {value!r}") from None
    if usual is not None and type(value) is not type(usual):
        raise ValueError(f"{key} must be of type {type(usual).__name__}, not {value!r}")
    return value


def flat_overrides(config: Any) -> dict[str, Any]:
    """Checks a dotted or nested mapping, or a YAML file of either, against CrypTen's settings."""
    source = "config"
    if isinstance(config, str | os.PathLike):
        source, config = str(config), _read_file(config)
    elif not isinstance(config, Mapping):
        raise TypeError(f"config must be like {{'encoder.precision_bits': 20}}, not {config!r}")
    current = _current() if config else {}
    known, overrides = dict(flatten(current)), {}
    for keys, value in settings_in(config, current, source):
        key = ".".join(map(str, keys))
        is_section = isinstance(value, Mapping) and "." not in key
        if is_section and not misspelling(keys, current):
            overrides[key] = value  # the program's own, as in a file for `cfg.load_config`
        else:
            overrides |= {k: _checked(k, each, known) for k, each in flatten({key: value})}
    return overrides


def job_config(overrides: Mapping[str, Any], provider: str | None) -> dict[str, Any]:
    config = _current()
    for key, value in {**overrides, **({"mpc.provider": provider} if provider else {})}.items():
        config = overlaid(config, tuple(key.split(".")), value)
    return config

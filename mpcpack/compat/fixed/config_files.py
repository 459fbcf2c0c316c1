"""CrypTen's config: YAML files as people save them, and `cfg` as a function's global."""

import difflib
import os
import pkgutil
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import yaml
from crypten.config import cfg
from omegaconf import OmegaConf


def _overlay(settings: dict[Any, Any], changes: Any, file: str, section: str = "") -> None:
    if changes is None:  # empty, or commented out
        return
    if not isinstance(changes, dict):
        place = f"{section[:-1]!r} in {file}" if section else file
        example = next(iter(settings))
        raise ValueError(f"{place} must hold settings such as '{example}: ...', not {changes!r}")
    for key, value in changes.items():
        name, dot, rest = str(key).partition(".")
        if isinstance(settings.get(name), dict):
            _overlay(settings[name], {rest: value} if dot else value, file, f"{section}{name}.")
            continue
        if key not in settings:
            for meant in difflib.get_close_matches(name, map(str, settings), n=1, cutoff=0.85):
                message = f"{file} sets {section}{name}, which CrypTen does not read."
                warnings.warn(f"{message} Did you mean {section}{meant}?", stacklevel=1)
        settings[key] = value


def load_config(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def load(self: Any, config_file: Any) -> None:
        if config_file is None:
            original(self, None)
            return
        # Given bytes, YAML finds the encoding from the BOM and does not depend on the locale.
        with open(config_file, "rb") as stream:
            changes = yaml.safe_load(stream)
        settings: Any = OmegaConf.to_container(type(self)().config)
        _overlay(settings, changes, os.fsdecode(config_file))
        self.config = OmegaConf.create(settings)

    return load


def duplicate(self: Any) -> Any:
    copy = type(self)()
    copy.set_config(self.config.copy())
    return copy


def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    """A function that names `cfg` and runs in another process means that process's own."""
    if self is cfg:
        return pkgutil.resolve_name, ("crypten.config:cfg",)
    return type(self), (), self.config, None, None, type(self).set_config

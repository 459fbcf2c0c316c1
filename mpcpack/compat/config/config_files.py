"""CrypTen's config: YAML files as people save them, and `cfg` as a function's global."""

import os
import pkgutil
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import yaml
from crypten.config import cfg
from omegaconf import OmegaConf

from mpcpack.compat.settings import misspelling, overlaid, settings_in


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
        file = os.fsdecode(config_file)
        for keys, value in settings_in(changes, settings, file):
            if meant := misspelling(keys, settings):
                message = f"{file} sets {'.'.join(map(str, keys))}, which CrypTen does not read."
                warnings.warn(f"{message} Did you mean {meant}?", stacklevel=1)
            settings = overlaid(settings, keys, value)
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

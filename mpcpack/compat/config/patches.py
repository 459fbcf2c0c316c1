"""The repairs to CrypTen's config."""

import pkgutil
from functools import wraps
from typing import Any

from crypten.config import cfg
from crypten.config.config import CrypTenConfig
from omegaconf import OmegaConf

from mpcpack.compat.patching import Method, repair, replace
from mpcpack.compat.settings import defaults, overlaid, read_changes


def _load_config(self: Any, config_file: Any) -> None:
    """Sets the defaults, with whatever the YAML file changes."""
    changes = {} if config_file is None else read_changes(config_file, defaults())
    self.config = OmegaConf.create(overlaid(defaults(), changes))


@repair
def config_files() -> None:
    """A YAML config had to list every setting, and a mistake in one was ignored or misread."""
    replace(CrypTenConfig, "load_config", lambda _: _load_config)


def _with_an_engine(set_config: Method) -> Method:
    @wraps(set_config)
    def set_whole_config(self: Any, config: Any) -> None:
        set_config(self, config)
        if "engine" not in self.config.get("mpc", ["engine"]):
            self.config.mpc.engine = defaults()["mpc"]["engine"]

    return set_whole_config


@repair
def engine_setting() -> None:
    """No setting chose between CrypTen's protocols and others."""
    replace(CrypTenConfig, "set_config", _with_an_engine)
    cfg.set_config(cfg.config)


def _copy(self: Any) -> Any:
    copy = type(self)()
    copy.set_config(self.config.copy())
    return copy


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    """A function that names `cfg` and runs in another process means that process's own."""
    if self is cfg:
        return pkgutil.resolve_name, ("crypten.config:cfg",)
    return type(self), (), self.config, None, None, type(self).set_config


@repair
def config_pickling() -> None:
    """Unpickling cfg recursed for ever, so a function that used it could not be sent to a party."""
    CrypTenConfig.__reduce_ex__ = _reduce
    CrypTenConfig.__copy__ = _copy

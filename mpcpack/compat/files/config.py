"""Reading and pickling CrypTen's config."""

import pkgutil
from typing import Any

from crypten.config import cfg
from crypten.config.config import CrypTenConfig
from omegaconf import OmegaConf

from mpcpack.compat.patching import Method, Patch
from mpcpack.compat.settings import defaults, overlaid, read_changes

_files = Patch("config-files", "One had to list every setting, and its mistakes were ignored.")
_engine = Patch("engine-setting", "No setting chose between CrypTen's protocols and others.")
_pickling = Patch("config-pickling", "Unpickling cfg recursed, so no job could use it.")


@_files.instead(CrypTenConfig, "load_config")
def _load_config(self: Any, config_file: Any) -> None:
    """Sets the defaults, with whatever the YAML file changes."""
    changes = {} if config_file is None else read_changes(config_file, defaults())
    self.config = OmegaConf.create(overlaid(defaults(), changes))


@_engine.around(CrypTenConfig, "set_config")
def _set_config(original: Method, self: Any, config: Any) -> None:
    original(self, config)
    if "engine" not in self.config.get("mpc", ["engine"]):
        self.config.mpc.engine = defaults()["mpc"]["engine"]


def _copy(self: Any) -> Any:
    copy = type(self)()
    copy.set_config(self.config.copy())
    return copy


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    """A function that names `cfg` and runs in another process means that process's own."""
    if self is cfg:
        return pkgutil.resolve_name, ("crypten.config:cfg",)
    return type(self), (), self.config, None, None, type(self).set_config


_engine.runs(lambda: cfg.set_config(cfg.config))
_pickling.sets(CrypTenConfig, __reduce_ex__=_reduce, __copy__=_copy)

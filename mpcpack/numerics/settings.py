"""CrypTen's configuration as a flat dict with dotted keys, which is how `config=` takes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from crypten.config import cfg
from omegaconf import OmegaConf

from mpcpack.compat.parties import config_snapshot
from mpcpack.runtime.config import flat_overrides, flatten

Settings = dict[str, Any]

PRECISION = "encoder.precision_bits"


def active_settings(overrides: Any = None) -> Settings:
    """Every setting now in force, with a `config` option on top."""
    return dict(flatten(config_snapshot())) | flat_overrides(overrides or {})


@contextmanager
def using_settings(settings: Settings) -> Iterator[None]:
    """Puts a whole new configuration in force, so that edits inside the block die with it."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    before = cfg.config
    cfg.set_config(OmegaConf.create(tree))
    try:
        yield
    finally:
        cfg.set_config(before)

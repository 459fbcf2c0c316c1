"""CrypTen's configuration as a flat dict with dotted keys, which is how `config=` takes it."""

from contextlib import AbstractContextManager
from typing import Any

from crypten.config import cfg

from mpcpack.compat.settings import flatten
from mpcpack.runtime.options import flat_overrides, job_config

Settings = dict[str, Any]

ENGINE = "mpc.engine"


def active_settings(overrides: Any = None, engine: str | None = None) -> Settings:
    """Every setting now in force, with the `config` and `engine` options on top."""
    changes = flat_overrides(overrides or {}) | ({ENGINE: engine} if engine else {})
    return dict(flatten(job_config(changes)))


def using_settings(settings: Settings) -> AbstractContextManager[None]:
    """Puts a copy of the config in force, so that edits inside the block die with it."""
    active = active_settings()
    changes = {key: value for key, value in settings.items() if value != active.get(key)}
    # temp_override reads its values back as YAML.
    return cfg.temp_override(
        {k: "null" if value is None else value for k, value in changes.items()}
    )

"""The repairs to CrypTen's config."""

from mpcpack.compat.patching import repair, replace


@repair
def config_files() -> None:
    """A YAML config had to list every setting, and was read in the locale's encoding."""
    from crypten.config.config import CrypTenConfig

    from mpcpack.compat.config import config_files

    replace(CrypTenConfig, "load_config", config_files.load_config)


@repair
def config_pickling() -> None:
    """Unpickling cfg recursed for ever, so a function that used it could not be sent to a party."""
    from crypten.config.config import CrypTenConfig

    from mpcpack.compat.config import config_files

    CrypTenConfig.__reduce_ex__ = config_files.reduce
    CrypTenConfig.__copy__ = config_files.duplicate

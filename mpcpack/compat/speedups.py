"""The speed-ups. Each leaves every share, message and generator state as CrypTen would."""

from mpcpack.compat.patching import speed_up


@speed_up
def config_lookups() -> None:
    """Every attribute of a CrypTensor reads a setting, and OmegaConf is slow to answer."""
    from crypten.config.config import CrypTenConfig

    from mpcpack.compat.fast import config

    CrypTenConfig.__getattribute__ = config.getattribute
    CrypTenConfig.temp_override = config.temp_override

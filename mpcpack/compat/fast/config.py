"""Reads CrypTen's settings straight from OmegaConf's nodes.

No value is kept on the side, so no way of assigning one can leave a stale copy. Whatever is not a
plain value, such as an interpolation or a missing key, goes through OmegaConf as before.
"""

from typing import Any

from crypten.config import cfg
from crypten.config.config import CrypTenConfig
from omegaconf import DictConfig

from mpcpack.compat.patching import Patch

_PLAIN_TYPES = frozenset({bool, int, float, type(None)})
_own_attribute = object.__getattribute__
_original_getattribute = CrypTenConfig.__getattribute__
_cfg_state = vars(cfg)
_lookups = Patch("config-lookups", "OmegaConf is slow to answer each encoder.", "speed-up")


def _is_plain(value: object) -> bool:
    if type(value) is str:
        return "${" not in value and "???" not in value
    return type(value) in _PLAIN_TYPES


class _Section(DictConfig):
    """The class that a node such as `cfg.functions` takes on when it is first read."""

    def __getattr__(self, key: str) -> Any:
        try:
            value = self.__dict__["_content"][key].__dict__["_val"]
        except (KeyError, TypeError):
            return super().__getattr__(key)
        return value if _is_plain(value) else super().__getattr__(key)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return DictConfig, (None,), self.__getstate__()


@_lookups.instead(CrypTenConfig, "__getattribute__")
def getattribute(self: CrypTenConfig, name: str) -> Any:
    state = _own_attribute(self, "__dict__")
    if name in state:
        return state[name]
    try:
        node = state["config"].__dict__["_content"][name]
    except (AttributeError, KeyError, TypeError):
        return _original_getattribute(self, name)
    if type(node) is DictConfig:
        object.__setattr__(node, "__class__", _Section)
    if type(node) is _Section and type(node.__dict__["_content"]) is dict:
        return node
    return _original_getattribute(self, name)


def setting(section: str, key: str) -> Any:
    """`cfg.<section>.<key>`, for code that reads it on every operation."""
    try:
        node = _cfg_state["config"].__dict__["_content"][section].__dict__["_content"][key]
        value = node.__dict__["_val"]
        if type(value) in _PLAIN_TYPES or _is_plain(value):
            return value
    except (AttributeError, KeyError, TypeError):
        pass
    return getattr(getattr(cfg, section), key)

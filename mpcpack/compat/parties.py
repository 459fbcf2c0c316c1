"""What a job takes along of its caller's CrypTen, which need not have been imported."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def config_snapshot() -> dict[str, Any]:
    """CrypTen's current config as plain dicts. OmegaConf's own way outlasts an empty job."""
    return _plain(sys.modules["crypten.config"].cfg.config)


def _plain(node: Any) -> Any:
    children = vars(node).get("_content")
    if not isinstance(children, dict):
        from omegaconf import OmegaConf

        return OmegaConf.to_container(node)
    return {
        key: state["_val"] if "_val" in (state := vars(child)) else _plain(child)
        for key, child in children.items()
    }


_STOCK = ("crypten.", "torch", "mpcpack.", "builtins", "collections", "numpy", "_codecs")


def _registries() -> list[dict[str, Any]]:
    crypten = sys.modules["crypten"]
    return [
        vars(crypten.common.serial.RestrictedUnpickler)["_RestrictedUnpickler__SAFE_CLASSES"],
        crypten.gradients.FUNCTION_REGISTRY,
        crypten.CrypTensor.__CRYPTENSOR_TYPES__,
    ]


def registrations() -> list[tuple[int, str, type]]:
    """The program's own safe classes, autograd functions and tensor types, as a fork would have."""
    if "crypten.optim" not in sys.modules:
        return []
    return [
        (number, name, cls)
        for number, registry in enumerate(_registries())
        for name, cls in registry.items()
        if isinstance(cls, type) and not cls.__module__.startswith(_STOCK)
    ]


@contextmanager
def registered(entries: list[tuple[int, str, type]]) -> Iterator[None]:
    registries = _registries()
    added = [entry for entry in entries if registries[entry[0]].get(entry[1]) is not entry[2]]
    for number, name, cls in added:
        registries[number][name] = cls
    try:
        yield
    finally:
        for number, name, _ in added:
            registries[number].pop(name, None)

"""Recognises CrypTen's objects without importing CrypTen."""

from functools import lru_cache

_ROLES = {
    ("crypten.cryptensor", "CrypTensor"): "share",
    ("crypten.mpc.primitives.arithmetic", "ArithmeticSharedTensor"): "share",
    ("crypten.mpc.primitives.binary", "BinarySharedTensor"): "share",
    ("crypten.nn.module", "Module"): "model",
}


@lru_cache(maxsize=256)
def _role(cls: type) -> str | None:
    for base in cls.__mro__:
        if role := _ROLES.get((base.__module__, base.__name__)):
            return role
    return None


def is_crypten_model(obj: object) -> bool:
    cls: type = type(obj)
    return _role(cls) == "model"


def refuse_encrypted(obj: object) -> None:
    """Raises TypeError if this one object is a secret share or an encrypted model."""
    cls: type = type(obj)
    role = _role(cls)
    if role == "share":
        raise TypeError(
            f"Cannot pack an encrypted {cls.__name__}: it is one party's share, which means "
            "nothing alone. Reveal it with get_plain_text() on every party, or keep it secret "
            "with mpcpack.save_shares()."
        )
    if role == "model" and getattr(obj, "encrypted", False):
        raise TypeError(
            f"Cannot pack an encrypted model ({cls.__name__}): its weights are one party's shares. "
            "Call model.decrypt() or mpcpack.reveal_model(model, dst=rank) on every party, or "
            "keep it secret with mpcpack.save_shares()."
        )

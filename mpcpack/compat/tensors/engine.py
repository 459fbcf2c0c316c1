"""Which engine runs, and what only CrypTen's has."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import crypten
import torch
from crypten.mpc import MPCTensor
from crypten.mpc.provider.provider import TupleProvider

from mpcpack.compat.fast.config import setting
from mpcpack.compat.handovers import torch_ops
from mpcpack.compat.patching import Method, Patch

# True in CrypTen's own methods and gradients, which count on its own rules for `data` and writes.
in_cryptens_code: ContextVar[bool] = ContextVar("in_cryptens_code", default=False)

_engines = Patch("engines", "CrypTen knows of no other engine, or of what that one lacks.")


def as_crypten(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    token = in_cryptens_code.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        in_cryptens_code.reset(token)


def _only_cryptens(feature: str) -> ValueError:
    return ValueError(
        f'Only CrypTen\'s engine has {feature}. Pass engine="crypten" to the launcher, or set '
        'cfg.mpc.engine = "crypten".'
    )


def is_native() -> bool:
    """Raises if the config asks the native engine for something that it lacks."""
    if setting("mpc", "engine") == "crypten":
        return False
    if setting("mpc", "protocol") != "beaver":
        raise _only_cryptens(f"the {setting('mpc', 'protocol')} protocol")
    if setting("mpc", "active_security"):
        raise _only_cryptens("active_security")
    return True


def require_cpu(*places: Any) -> None:
    devices = [torch.device(place) for place in places if isinstance(place, str | torch.device)]
    if any(device.type != "cpu" for device in devices) and is_native():
        raise _only_cryptens("shares on a GPU")


@_engines.around(MPCTensor, "cuda", "to")
def _place(original: Method, self: MPCTensor, *args: Any, **kwargs: Any) -> Any:
    require_cpu("cuda" if original.__name__ == "cuda" else None, *args, kwargs.get("device"))
    return original(self, *args, **kwargs)


@_engines.around(TupleProvider, "trace", "fill_cache", "load_cache", "save_cache")
def _use_cache(original: Method, self: TupleProvider, *args: Any, **kwargs: Any) -> Any:
    is_stopping = original.__name__ == "trace" and not next(iter([*args, *kwargs.values()]), True)
    if not is_stopping and is_native():
        raise _only_cryptens("a tuple cache")
    return original(self, *args, **kwargs)


@_engines.around(crypten.nn.Module, "__call__")
def _call_model(original: Method, model: crypten.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if not model.encrypted or setting("mpc", "engine") == "crypten":
        return original(model, *args, **kwargs)
    with torch_ops.methods.inside(model):
        return original(model, *args, **kwargs)

"""Notices opened values that look like the default engine's failures. It opens nothing itself."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor
from torch.utils.weak import WeakIdKeyDictionary

from mpcpack.compat.products import PRODUCTS
from mpcpack.compat.stubs import Hook, observing
from mpcpack.testing.plugin.messages import Suspect
from mpcpack.testing.plugin.rank import relaying
from mpcpack.torch_ops import engines as engine
from mpcpack.torch_ops.engines.crypten import CrypTenEngine
from mpcpack.wire.sites import Site, user_site

_TRUNCATING = (*PRODUCTS, "mul_", "div", "div_", "square", "square_")
_RESULTS = {
    **dict.fromkeys(("sigmoid", "softmax"), (0, 1)),
    **dict.fromkeys(("cos", "erf", "sin", "tanh"), (-1, 1)),
    **dict.fromkeys(("exp", "inv_sqrt", "norm", "sqrt", "var"), (0, math.inf)),
    "log_softmax": (-math.inf, 0),
}
_SLACK = 0.25  # more than an approximation is off inside its range


def _garbage_from(scale: int) -> float:
    """A product that has wrapped lands anywhere up to `most`, and a failed truncation above it."""
    most = 2.0**63 / scale**2
    return max(most / 128, min(most / 2, 2.0**16))


class _Watcher:
    def __init__(self, has_truncated: bool) -> None:
        self._has_truncated = has_truncated
        self._made_by: Any = WeakIdKeyDictionary()
        self._told: set[Site] = set()

    def truncating(self, operation: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._has_truncated = True
            return operation(*args, **kwargs)

        return watched

    def bounded(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            self._made_by[result.share] = name, result.share._version
            return result

        return watched

    def opening(self, get_plain_text: Callable[..., Any]) -> Callable[..., Any]:
        def watched(secret: Any, *args: Any, **kwargs: Any) -> Any:
            opened = get_plain_text(secret, *args, **kwargs)
            is_seen = self._has_truncated and opened is not None and opened.numel()
            doubt = self._doubt(secret, opened) if is_seen else None
            if doubt and (site := user_site()) not in self._told:
                self._told.add(site)
                relaying.tell(Suspect(site, doubt))
            return opened

        return watched

    def _doubt(self, secret: Any, opened: torch.Tensor) -> str | None:
        if type(engine.current()) is not CrypTenEngine:  # inside a simulation
            return None
        extremes = [value.item() for value in opened.aminmax()]
        name, version = self._made_by.get(secret.share, (None, None))
        if version == secret.share._version:
            low, high = _RESULTS[name]
            for value in extremes:
                if not low - _SLACK <= value <= high + _SLACK:
                    return f"{value:.4g}, which {name} cannot give"
        largest = max(extremes, key=abs)
        return f"{largest:.4g}" if abs(largest) >= _garbage_from(secret.encoder.scale) else None


def watching(*, has_truncated: bool) -> AbstractContextManager[None]:
    """Until something has been truncated, a large value is only what the test put in."""
    watcher = _Watcher(has_truncated)
    hooks: list[Hook] = [
        (ArithmeticSharedTensor, "get_plain_text", watcher.opening),
        *((ArithmeticSharedTensor, name, watcher.truncating) for name in _TRUNCATING),
        *((MPCTensor, name, partial(watcher.bounded, name)) for name in _RESULTS),
    ]
    return observing("openings", hooks)

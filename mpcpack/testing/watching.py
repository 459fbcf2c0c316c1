"""The half of `assert_no_leak` that runs in the ranks: what a party sees of one run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np
import torch
from crypten.mpc import MPCTensor

from mpcpack.compat import intercept
from mpcpack.runtime import current_party
from mpcpack.wire.communicator import PartyCommunicator
from mpcpack.wire.sites import user_site
from mpcpack.wire.steps import current_steps
from mpcpack.wire.tensors import describe

_FLOAT_SCALE = 2.0**16


@contextmanager
def public_output() -> Iterator[None]:
    """Declares to `assert_no_leak` that what this block opens or sends is meant to be public."""
    steps = current_steps("public_output")
    transcript = steps.transcript
    seen = len(transcript or ())
    yield
    if transcript is not None:
        transcript[seen:] = [replace(event, public=True) for event in transcript[seen:]]


def watch(fn: Callable[[Any], object], secret: Any, owner: int) -> Any:
    """Runs in each rank, and returns its view as places and one array of values."""
    steps = current_steps("assert_no_leak")
    transcript = steps.transcript
    assert transcript is not None

    # A share that arrives is random until it meets those that the party already has.
    def note_share(init: Callable[..., None]) -> Callable[..., None]:
        @wraps(init)
        def noted(self: Any, *args: Any, **kwargs: Any) -> None:
            init(self, *args, **kwargs)
            if self.share.numel():
                steps.note("held", "cryptensor", None, self.share, user_site())

        return noted

    def note_total(gather: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        @wraps(gather)
        def noted(*args: Any, **kwargs: Any) -> list[Any]:
            gathered = gather(*args, **kwargs)
            if gathered[0] is not None:
                steps.note("opened", gather.__name__, None, sum(gathered))
            return gathered

        return noted

    with ExitStack() as stack:
        stack.enter_context(intercept(MPCTensor, "__init__", note_share))
        for name in ("gather", "all_gather"):
            stack.enter_context(intercept(PartyCommunicator, name, note_total))
        fn(secret)
    events = [event for event in transcript if not event.public]
    transcript.clear()
    if current_party().rank == owner:
        return None
    values = [_as_integers(event.value) for event in events]
    places = [
        (event.kind, event.op, event.source, tuple(event.site), describe([event.value]), len(own))
        for event, own in zip(events, values, strict=True)
    ]
    return places, np.concatenate([np.empty(0, dtype=np.int64), *values])


def _as_integers(tensor: torch.Tensor) -> np.ndarray:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not tensor.is_floating_point():
        return tensor.flatten().long().numpy()
    floats = tensor.flatten().double()
    fixed = (floats * _FLOAT_SCALE).nan_to_num().clamp(-(2.0**62), 2.0**62).round().long()
    return torch.cat([fixed, floats.view(torch.int64)]).numpy()

"""The half of `assert_no_leak` that runs in the ranks: what a party sees of one run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor

from mpcpack.compat.patching import Method
from mpcpack.compat.stubs import Hook, observing
from mpcpack.packing.nested import leaves
from mpcpack.runtime.identity import current_party
from mpcpack.wire.communicator import RECEIVING, PartyCommunicator
from mpcpack.wire.sites import is_library_file, user_site
from mpcpack.wire.steps import Steps, current_steps
from mpcpack.wire.tensors import describe

_FLOAT_SCALE = 2.0**16
_SHARED = (MPCTensor, ArithmeticSharedTensor, BinarySharedTensor)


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
    with _noting_more(steps):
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


def _noting_more(steps: Steps) -> AbstractContextManager[None]:
    """Adds what a party can make of its messages. A share is random until it meets the others."""

    def note_held(shared: Any) -> None:
        if (share := _innermost(shared)).numel():
            steps.note("held", "share", None, share, user_site())

    def on_sharing(init: Method, secret: Any, /, *args: Any, **kwargs: Any) -> None:
        init(secret, *args, **kwargs)
        note_held(secret)

    def on_reading(read: Method, shared: Any) -> Any:
        if not is_library_file(sys._getframe(2).f_code.co_filename):
            note_held(shared)
        return read(shared)

    def on_receiving(name: str, receive: Method, /, *args: Any, **kwargs: Any) -> Any:
        result = receive(*args, **kwargs)
        if name.endswith("gather") and result[0] is not None:
            steps.note("opened", name, None, sum(result))
        elif name.endswith("_obj"):
            for tensor in _found_in(result, torch.Tensor):
                steps.note("opened", name, None, tensor)
        if not is_library_file((caller := sys._getframe(2)).f_code.co_filename):
            for shared in _found_in(dict(caller.f_locals), _SHARED):
                note_held(shared)
        return result

    hooks: list[Hook] = [
        (MPCTensor, "__init__", on_sharing),
        *((owner, "share", on_reading) for owner in _SHARED),
        *((PartyCommunicator, name, partial(on_receiving, name)) for name in RECEIVING),
    ]
    return observing("leaks", hooks)


def _innermost(shared: Any) -> Any:
    return _innermost(shared._tensor) if isinstance(shared, _SHARED) else shared


def _found_in(value: Any, kinds: Any) -> Iterator[Any]:
    return (leaf for leaf in leaves(value, depth=3) if isinstance(leaf, kinds))


def _as_integers(tensor: torch.Tensor) -> np.ndarray:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not tensor.is_floating_point():
        return tensor.flatten().long().numpy()
    floats = tensor.flatten().double()
    fixed = (floats * _FLOAT_SCALE).nan_to_num().clamp(-(2.0**62), 2.0**62).round().long()
    return torch.cat([fixed, floats.view(torch.int64)]).numpy()

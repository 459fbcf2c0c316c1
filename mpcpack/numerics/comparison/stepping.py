"""Cuts a run into steps that are the same on secrets and on floats.

The two kinds of tensor share no code, but the user's program is the same for both. So a step is
one call or operator in the user's code, one layer, or the encryption of one input.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any

import crypten
import torch
from crypten.mpc import MPCTensor

from mpcpack.compat.stubs import observing
from mpcpack.models.graph import Node
from mpcpack.numerics.comparison.program import encrypted
from mpcpack.runtime.ranges.findings import CallSite
from mpcpack.wire.sites import current_layer, is_library_file, tracking_layers, user_site

_NAMES = {"cryptensor": "encrypt", "encrypted": "encrypt", "rsub": "sub", "rdiv": "div"}


@dataclass(frozen=True)
class Step:
    key: Any  # the same for the same step of another run
    place: CallSite  # its operation is named only in a run on floats


def _is_numeric(value: Any) -> bool:
    if isinstance(value, MPCTensor):
        return bool(value.ptype == crypten.mpc.arithmetic)
    return isinstance(value, torch.Tensor)


class _Stepper:
    def __init__(self, note: Callable[[Step, Any], None]) -> None:
        self._note = note
        self._counts: Counter[Any] = Counter()
        self._running: list[tuple[FrameType, list[str]]] = []

    def _finish(self, position: Any, name: str, result: Any, caller: FrameType | None) -> None:
        results = result if isinstance(result, tuple | list) else [result]
        for each in filter(_is_numeric, results):
            self._counts[position] += 1
            place = CallSite(name, user_site(caller), current_layer())
            self._note(Step((position, self._counts[position]), place), each)

    def profile(self, frame: FrameType, event: str, result: Any) -> None:
        code, caller = frame.f_code, frame.f_back
        if event == "call" and caller is not None:
            if code is encrypted.__code__ or (
                is_library_file(code.co_filename) and not is_library_file(caller.f_code.co_filename)
            ):
                self._running.append((frame, [code.co_name]))
            if self._running and code.co_name == "__torch_function__":
                names = self._running[-1][1]
                if names[0] in ("__torch_function__", "wrapped"):  # torch's frames, of no name
                    names[0] = getattr(frame.f_locals.get("func"), "__name__", names[0])
        elif event == "return" and caller and self._running and self._running[-1][0] is frame:
            name = self._running.pop()[1][0].strip("_")
            if _is_numeric(result) or isinstance(result, tuple | list):
                span = next(islice(caller.f_code.co_positions(), caller.f_lasti // 2, None))
                position = caller.f_code.co_filename, span
                self._finish(position, _NAMES.get(name, name), result, caller)

    def layer(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def stepped(module: Any, *args: Any, **kwargs: Any) -> Any:
            result = call(module, *args, **kwargs)
            name = module.step.op if isinstance(module, Node) else type(module).__name__
            self._finish(current_layer(), name, result, None)
            return result

        return stepped


@contextmanager
def stepping(note: Callable[[Step, Any], None]) -> Iterator[None]:
    """Calls `note` with each tensor that a step returns, before the program goes on."""
    stepper, profiler = _Stepper(note), sys.getprofile()
    hooks = [(crypten.nn.Module, "__call__", stepper.layer)]
    with tracking_layers(), observing("steps", hooks):
        sys.setprofile(stepper.profile)
        try:
            yield
        finally:
            if hasattr(profiler, "enable"):  # cProfile's is no function
                profiler.enable()  # type: ignore[union-attr]
            else:
                sys.setprofile(profiler)

"""Keeps the places where torch stops a gradient, of which ONNX knows nothing.

Each is traced as `where(True, x, mark)`, which is x in any runtime. Importing finds the mark.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpcpack.models.export.intercepting import Handler, in_custom_function
from mpcpack.packing.nested import map_leaves

_MARK = -7_654_321  # for a whole tensor; the numbers below it stand for rows 0, 1, ...
_DETACHING = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def marked(x: Tensor, row: int | None = None) -> Tensor:
    """x, with no gradient for one row, or for any."""
    mark = torch.tensor(_MARK if row is None else _MARK - 1 - row, dtype=x.dtype)
    return torch.where(torch.tensor(True), x.detach() if row is None else x, mark)


def settings_of(number: float) -> dict[str, int] | None:
    """The attributes of the Identity step that a mark stands for."""
    if not (2 * _MARK < number <= _MARK and number.is_integer()):
        return None
    return {"detach": 1} if number == _MARK else {"frozen_row": _MARK - 1 - int(number)}


class Stops:
    """Marks the calls of one trace."""

    def __init__(self, inputs: tuple[Tensor, ...]) -> None:
        self._inputs = inputs
        self._aliases: list[tuple[Tensor, Tensor]] = []  # each detached tensor, and its source

    def call(self, run: Handler, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Has `run` make the call of torch's `func`."""
        name = getattr(func, "__name__", "")
        if func in _DETACHING and args and args[0].is_floating_point():
            self._aliases.append((marked(args[0]), args[0]))
            return self._aliases[-1][0]
        if name == "__set__" and self._source(args[1]) is args[0]:
            return None  # the end of `weight.data *= mask`
        writes = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
        source = self._source(args[0]) if writes and args else None
        if source is not None and name != "requires_grad_":  # in torch they share their memory
            with torch.no_grad():
                run(func, source, *args[1:], **kwargs)
        # A custom Function's forward also runs without gradients, but passes them on.
        if not (torch.is_grad_enabled() or in_custom_function() or name in ("__get__", "__set__")):
            # Once for each tensor, since attention asks whether `query is key`.
            read, kwargs = map_leaves(partial(self._stopped, made={}), (args[writes:], kwargs))
            args = *args[:writes], *read
        return run(func, *args, **kwargs)

    def _source(self, value: Any) -> Tensor | None:
        return next((source for alias, source in self._aliases if alias is value), None)

    def _stopped(self, value: Any, made: dict[int, Tensor]) -> Any:
        if not torch.is_tensor(value) or not value.is_floating_point():
            return value
        if id(value) not in made and (value.requires_grad or any(value is x for x in self._inputs)):
            made[id(value)] = marked(value)
        return made.get(id(value), value)

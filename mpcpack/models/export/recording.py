"""Runs a torch model in plaintext and notes what it does, so that two runs can be compared."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from xxhash import xxh3_64_intdigest

from mpcpack.compat.tracing import DispatchMode
from mpcpack.models.export import dropouts
from mpcpack.models.export.intercepting import callers, layer_finder
from mpcpack.models.export.tracing import Traceable
from mpcpack.models.slots import named_tensors

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_LIBRARIES = ("torch.", "mpcpack.")


class Call(NamedTuple):
    op: str
    numbers: list[object]  # its settings and constants, which an export would make public
    tables: list[int]  # digests of its constants of several floats, which would be secret


class Recording(DispatchMode):
    """One call, with dropout and batch statistics off, since a converted model has its own.

    Its data are the inputs, the weights and all that is computed from them.
    """

    def __init__(self, model: Traceable) -> None:
        super().__init__()
        self.calls: dict[str, list[Call]] = defaultdict(list)  # those that meet data, by layer
        self.strays: dict[int, Tensor] = {}  # floats that are neither data nor made in this run
        self.reads_floats = False  # whether a float of the data became a plain number
        self.rates: list[float] = []
        self.frozen_means: set[int] = set()
        self.users_of_len: dict[int, dict[str, Any]] = {}
        self._running_layer = layer_finder(model.root)
        weights = [x for x in named_tensors(model).values() if x.is_floating_point()]
        self._known = WeakIdKeyDictionary(dict.fromkeys([*model.inputs.values(), *weights]))
        self._data = WeakSet(tensor.untyped_storage() for tensor in self._known)
        torch.default_generator.manual_seed(0)
        with torch.no_grad(), self:
            self.outputs = model.run(model.inputs.values(), self._call)
        self._meet(self.outputs)

    def _note_rate(self, rate: float, is_on: bool) -> float:
        self.rates.append(rate * is_on)
        return 0.0

    def _call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = dropouts.at_rate(self._note_rate, func, args, kwargs)
        if func is functional.batch_norm and args[1] is not None:
            if not kwargs.get("training"):
                self.frozen_means.add(id(args[1]))
            kwargs = kwargs | {"training": False, "momentum": 0.0}
        elif func in _FROM_LISTS:
            self.reads_floats |= any(map(torch.is_tensor, tree_leaves(args[-1:])))
        elif func is Tensor.__len__:
            homes = (frame.f_globals for frame in callers())
            own = next(h for h in homes if not h.get("__name__", "").startswith(_LIBRARIES))
            self.users_of_len[id(own)] = own
        elif func in _RECURRENT and len(args) == 9:
            flag = 7 if isinstance(args[3], list | tuple) else 6  # for a packed sequence, or not
            args = *args[:flag], args[flag] and args[flag - 1] > 0, *args[flag + 1 :]
        return func(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = tree_leaves((args, kwargs))
        if op is not torch.ops.aten.lift_fresh.default:
            self._meet(operands)
        if meets_data := any(map(self._is_data, operands)):
            read = operands[op._schema.is_mutable :]  # what it writes to may hold any bits before
            self.calls[self._running_layer()].append(self._describe(op, read))
        result = op(*args, **kwargs or {})
        self.reads_floats |= meets_data and isinstance(result, float)
        for tensor in filter(_is_dense, tree_leaves(result)):
            self._known[tensor] = None
            if meets_data:
                self._data.add(tensor.untyped_storage())
        return result

    def _meet(self, values: Iterable[object]) -> None:
        floats = (x for x in values if isinstance(x, Tensor) and x.is_floating_point())
        self.strays.update((id(x), x) for x in floats if x not in self._known)

    def _is_data(self, value: Any) -> bool:
        return _is_dense(value) and value.untyped_storage() in self._data

    def _describe(self, op: Any, operands: list[Any]) -> Call:
        call = Call(str(op), [], [])
        for value in operands:
            if not isinstance(value, Tensor):
                call.numbers.append(repr(value))
            elif _is_dense(value) and not self._is_data(value):
                is_table = value.is_floating_point() and value.numel() > 1
                digest = xxh3_64_intdigest(value.detach().double().numpy().tobytes())
                (call.tables if is_table else call.numbers).append(digest)
        return call


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided

"""Runs a torch model in plaintext and notes what it does, so that two runs can be compared."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from xxhash import xxh3_64_intdigest

from mpcpack.models.export.intercepting import layer_finder


class Call(NamedTuple):
    op: str
    numbers: list[object]  # its settings and constants, which an export would make public
    tables: list[int]  # digests of its constants of several floats, which would be secret


class Recorder(TorchDispatchMode):
    """Notes each of torch's operators that meets `data`, or anything computed from it."""

    def __init__(self, root: nn.Module, data: Iterable[Tensor]) -> None:
        super().__init__()
        self.calls: dict[str, list[Call]] = defaultdict(list)  # by layer
        self.strays: dict[int, Tensor] = {}  # floats that are neither data nor made in this run
        self.reads_floats = False  # whether a float of the data became a plain number
        self._running_layer = layer_finder(root)
        self._known = WeakIdKeyDictionary(dict.fromkeys(data))
        self._data = WeakSet(tensor.untyped_storage() for tensor in self._known)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator imports torch's compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = tree_leaves((args, kwargs))
        if op is not torch.ops.aten.lift_fresh.default:
            self.meet(operands)
        meets_data = any(map(self._is_data, operands))
        if meets_data:  # what it writes to may hold any bits before
            self.calls[self._running_layer()].append(
                self._describe(op, operands[op._schema.is_mutable :])
            )
        result = op(*args, **kwargs or {})
        self.reads_floats |= meets_data and isinstance(result, float)
        for tensor in filter(_is_dense, tree_leaves(result)):
            self._known[tensor] = None
            if meets_data:
                self._data.add(tensor.untyped_storage())
        return result

    def meet(self, values: Iterable[object]) -> None:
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

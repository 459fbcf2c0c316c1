"""The one check of what a pickle does, whether it comes from a file or from another party.

A list of names is not enough: a pickle could still call an object that it has built, or set
attributes on a class. The rules are those of torch's `weights_only`, for every protocol.
"""

import pickle
from collections.abc import Callable, MutableMapping, MutableSequence, MutableSet
from typing import IO, Any, ClassVar

import torch

_CALLED_BY_PICKLE = {"__setstate__", "add", "append", "extend"}
_UNNAMED = (list, dict, set, torch.Tensor, torch.nn.Parameter)  # made without their class's name
_CONTAINER = MutableSequence | MutableMapping | MutableSet


class RefusedPickle(pickle.UnpicklingError, ValueError):
    """Each is what a caller of torch's unpickler, or of CrypTen's, catches."""


def _whole(line: bytes) -> bytes:
    if not line.endswith(b"\n"):
        raise EOFError("The pickle ends in the middle of a name")
    return line


class CheckedUnpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, file: IO[bytes], **options: Any) -> None:
        super().__init__(file, **options)
        self._named: dict[int, Any] = {}
        self._file_readline = lambda: _whole(file.readline())

    def admit(self, module: str, name: str) -> Any:
        """What the name stands for. Raises RefusedPickle if it is not one to trust."""
        raise NotImplementedError

    def find_class(self, module: str, name: str) -> Any:
        return self.named(self.admit(module, name))

    def named(self, value: Any) -> Any:
        """Lets the pickle call this, and fill in its instances."""
        return self._named.setdefault(id(value), value)

    def _may_call(self, function: Any) -> bool:
        return id(function) in self._named

    def _may_build(self, target: Any) -> bool:
        kind = type(target)
        is_known = kind in _UNNAMED or self._may_call(kind)
        return is_known and _CALLED_BY_PICKLE.isdisjoint(getattr(target, "__dict__", ()))

    def _may_fill(self, target: Any) -> bool:
        return isinstance(target, _CONTAINER) and self._may_build(target)


def _check(opcode: bytes, allows: Callable[[CheckedUnpickler, Any], bool], depth: int) -> None:
    """The opcode's target is so deep in the stack, or at depth 0 just under the last mark."""
    run = CheckedUnpickler.dispatch[opcode[0]]

    def checked(self: CheckedUnpickler) -> None:
        target = self.stack[-depth] if depth else self.metastack[-1][-1]
        if not allows(self, target):
            raise RefusedPickle(f"The pickle tries to call or alter a {type(target).__name__}")
        run(self)

    CheckedUnpickler.dispatch[opcode[0]] = checked


def _refuse(self: CheckedUnpickler) -> None:
    raise RefusedPickle("The pickle makes an object in a way that Python 3 never writes")


for _opcode, _depth in (pickle.REDUCE, 2), (pickle.NEWOBJ, 2), (pickle.NEWOBJ_EX, 3):
    _check(_opcode, CheckedUnpickler._may_call, _depth)
_check(pickle.BUILD, CheckedUnpickler._may_build, 2)
_check(pickle.APPEND, CheckedUnpickler._may_fill, 2)
_check(pickle.SETITEM, CheckedUnpickler._may_fill, 3)
for _opcode in pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS:
    _check(_opcode, CheckedUnpickler._may_fill, 0)
for _opcode in pickle.INST, pickle.OBJ, pickle.EXT1, pickle.EXT2, pickle.EXT4:
    CheckedUnpickler.dispatch[_opcode[0]] = _refuse

"""The fallback for objects with no native form.

dill copies a class that cannot be imported, and an instance of the copy equals no instance of
the original. So such classes travel beside the objects, each under a token, and a process that
already has the class keeps its own.
"""

import io
import pickle
import secrets
import sys
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle
import dill

from mpcpack.compat.tensor_pickling import reduce_torch
from mpcpack.errors import PackError
from mpcpack.packing.encrypted import refuse_encrypted

_PROTOCOL = 4
_tokens: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_classes: WeakValueDictionary[str, type] = WeakValueDictionary()


class _Pickler(dill.Pickler):
    def __init__(self, file: io.BytesIO, classes: dict[type, int] | None) -> None:
        super().__init__(file, _PROTOCOL, recurse=True)
        self._local_classes = classes

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, type) and "__module__" in vars(obj) and not _is_local(obj):
            return obj.__qualname__  # dill would copy torch.optim's, whose modules are hidden
        return reduce_torch(obj)

    def persistent_id(self, obj: object) -> int | None:
        # The one hook that sees every object, at any depth.
        _check(obj)
        if self._local_classes is None or not isinstance(obj, type) or not _is_local(obj):
            return None
        return self._local_classes.setdefault(obj, len(self._local_classes))


class _ClassPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        reduced = reduce_torch(obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced

    def persistent_id(self, obj: object) -> None:
        _check(obj)


class _Unpickler(dill.Unpickler):
    classes: list[type]

    def persistent_load(self, index: int) -> type:
        return self.classes[index]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("dill._dill", "_create_namedtuple"):
            return _named_tuple
        return super().find_class(*_current_name(module, name))


def _current_name(module: str, name: str) -> tuple[str, str]:
    if not module.startswith("mpcpack."):
        return module, name
    from mpcpack.compat.files.moved import current_name  # imports CrypTen

    return current_name(module, name)


def _named_tuple(name: str, fields: Any, module: str, *defaults: Any) -> Any:
    """dill looks these classes up itself, and makes a bare copy of one that it does not find."""
    module, name = _current_name(module, name)
    return dill._dill._create_namedtuple(name, fields, module, *defaults)


class _Encrypted(BaseException):
    """Carries the refusal past dill's handlers for things that it cannot pickle."""


def _check(obj: object) -> None:
    try:
        refuse_encrypted(obj)
    except TypeError as error:
        raise _Encrypted(error) from None


def _is_local(cls: type) -> bool:
    """Whether a class written in Python is one that another process could not import."""
    found = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return "__module__" in vars(cls) and (found is not cls or cls.__module__ == "__main__")


def _dump(value: object, classes: dict[type, int] | None) -> bytes:
    file = io.BytesIO()
    _Pickler(file, classes).dump(value)
    return file.getvalue()


def _dump_classes(classes: list[type]) -> bytes:
    """cloudpickle can copy an enum, which dill cannot; dill can copy a lock or an open file."""
    file = io.BytesIO()
    try:
        _ClassPickler(file, _PROTOCOL).dump(classes)
    except (TypeError, pickle.PicklingError):
        return _dump(classes, None)
    return file.getvalue()


def dumps(objects: Any) -> bytes:
    classes: dict[type, int] = {}
    try:
        body = _dump(objects, classes)
        definitions = _dump_classes(list(classes))
    except _Encrypted as refusal:
        raise refusal.args[0] from None
    except Exception as error:
        names = ", ".join(dict.fromkeys(type(obj).__name__ for obj in objects))
        raise TypeError(
            f"Cannot pack {names} ({error}). Pack tensors, numbers, strings and containers instead."
        ) from error
    labels = [(_token(cls), cls.__module__, cls.__qualname__) for cls in classes]
    return bytes(dill.dumps((labels, definitions, body), _PROTOCOL))


def loads(data: bytes) -> Any:
    try:
        labels, definitions, body = dill.loads(data)
        classes: Any = [_known_class(*label) for label in labels]
        if None in classes:
            copies = _Unpickler(io.BytesIO(definitions)).load()
            classes = [
                known or _classes.setdefault(token, copy)
                for known, copy, (token, _, _) in zip(classes, copies, labels, strict=True)
            ]
        unpickler = _Unpickler(io.BytesIO(body), ignore=True)
        unpickler.classes = classes
        return unpickler.load()
    except Exception as error:
        raise PackError(
            f"Cannot unpickle a packed object ({type(error).__name__}: {error}). "
            "It needs the same Python version and modules as where it was packed."
        ) from error


def _token(cls: type) -> str:
    token = _tokens.setdefault(cls, secrets.token_hex(16))
    _classes[token] = cls
    return token


def _known_class(token: str, module: str, name: str) -> type | None:
    namesake = getattr(sys.modules["__main__"], name, None) if module == "__main__" else None
    return _classes.get(token) or (namesake if isinstance(namesake, type) else None)

"""Checkpoints in torch's format from before zip files, under its `weights_only` unpickler.

torch refuses every module in such a file, since a module's class is stored as a persistent id
beside its source code. From 2.16 it refuses the whole format.
"""

import io
import pickle
import pickletools
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import _weights_only_unpickler as restricted

_AS_STORAGE = pickle.BINUNICODE + len(b"storage").to_bytes(4, "little") + b"storage"
_HEADER_PICKLES = 3


def is_old(file: IO[bytes]) -> bool:
    start = file.tell()
    magic = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
    found = magic in file.read(32)
    file.seek(start)
    return found


class Checkpoint:
    """Five pickles, of which the fourth is the value and the fifth lists the storages after it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        data = file.read()
        stream = io.BytesIO(data)
        for _ in range(_HEADER_PICKLES):
            restricted.load(stream)
        start = mark = copied = stream.tell()
        parts = [data[:start]]
        # The unpickler admits only ids that begin with "storage", so each gets that wrapper.
        for opcode, _, position in pickletools.genops(stream):
            if opcode.name == "MARK":
                mark = position or 0
            elif opcode.name == "BINPERSID":
                parts += [data[copied:mark], _AS_STORAGE, data[mark:position], pickle.TUPLE2]
                copied = mark = position or 0
        self._listed = set(restricted.load(stream))
        self._data = b"".join([*parts, memoryview(data)[copied:]])
        stream.seek(start)
        names = restricted.get_globals_in_pkl(stream)
        self.names = names.difference(
            restricted._get_allowed_globals(), restricted._get_user_allowed_globals()
        )

    def load(self, map_location: Any = None, encoding: str = "utf-8", **_: Any) -> Any:
        listed, size = self._listed, len(self._data)

        class Unpickler(restricted.Unpickler):
            def load(self) -> Any:
                def unwrapped(wrapper: tuple[Any, ...]) -> Any:
                    kind, *fields = wrapper[1]
                    if kind in ("module", b"module"):
                        return fields[0]
                    # One that the file does not fill would show whatever its memory held before.
                    if fields[1] not in listed or fields[3] > size:
                        raise pickle.UnpicklingError("a tensor has no data in the file")
                    return load_storage(wrapper[1])

                load_storage = self.persistent_load
                vars(self)["persistent_load"] = unwrapped
                return super().load()

        stream = io.BytesIO(self._data)  # no real file, so that torch does not try it as a tar file
        module = SimpleNamespace(load=restricted.load, Unpickler=Unpickler)
        value = torch.serialization._legacy_load(stream, map_location, module, encoding=encoding)
        self._file.seek(stream.tell() - size, io.SEEK_CUR)  # another checkpoint may follow
        return value

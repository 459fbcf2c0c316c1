"""Checkpoints in torch's format from before zip files, which is also how tensors are pickled."""

import io
from types import SimpleNamespace
from typing import IO, Any

import torch

from mpcpack.compat.files.checking import CheckedUnpickler, RefusedPickle

_NO_DATA = "A tensor has no data in the file"


def is_old(file: IO[bytes]) -> bool:
    start = file.tell()
    found = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)
    file.seek(start)
    return found


def load(
    file: IO[bytes], kind: type[CheckedUnpickler], map_location: Any = None, **options: Any
) -> Any:
    """Five pickles, of which the fourth is the value and the fifth lists the storages after it."""
    data = file.read()
    stream = io.BytesIO(data)  # no real file, so that torch does not try it as a tar file
    used, headers = set(), []

    class Unpickler(kind):  # type: ignore[valid-type,misc]
        def load(self) -> Any:
            def bounded(reference: tuple[Any, ...]) -> Any:
                if reference[0] not in ("module", b"module"):
                    used.add(reference[2])
                    if reference[4] > len(data):
                        raise RefusedPickle(_NO_DATA)
                    return load_storage(reference)
                return reference[1]

            load_storage = self.persistent_load
            self.__dict__["persistent_load"] = bounded
            return super().load()

    def load_header(*_: Any, **options: Any) -> Any:
        headers.append(kind(stream, **options).load())
        return headers[-1]

    module = SimpleNamespace(load=load_header, Unpickler=Unpickler)
    encoding = options.get("encoding", "utf-8")
    value = torch.serialization._legacy_load(stream, map_location, module, encoding=encoding)
    if not used <= set(headers[-1]):  # it would show whatever its memory held before
        raise RefusedPickle(_NO_DATA)
    file.seek(stream.tell() - len(data), io.SEEK_CUR)  # another checkpoint may follow
    return value

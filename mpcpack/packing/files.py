"""Files and folders that appear whole or not at all, and are on the disk once they have."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO


def refuse_replacing_inputs(out: Path, inputs: Iterable[Path]) -> None:
    """Raises if `out` is one of the inputs under any name, or a folder that holds one."""
    if not out.exists():
        return
    target = out.resolve()
    for path in inputs:
        if path.samefile(out) or any(
            place.is_relative_to(target) for place in (path.resolve(), path.parent.resolve())
        ):
            raise FileExistsError(
                f"Writing {out} would replace the input {path}. Choose another output."
            )


def _check_output(path: Path, *, is_folder: bool, overwrite: bool) -> None:
    if path.is_dir() and not is_folder:
        raise IsADirectoryError(f"{path} is a folder; give the name of a file to write.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if is_folder and Path.cwd().is_relative_to(path.resolve()):
        raise FileExistsError(
            f"Writing {path} would replace the working folder. Name a new folder instead."
        )
    if path.exists() and not (path.is_file() or path.is_dir()):  # such as /dev/null
        raise FileExistsError(f"{path} is a device, pipe or socket. Choose another output.")
    is_empty_folder = path.is_dir() and not path.is_symlink() and not any(path.iterdir())
    if os.path.lexists(path) and not (overwrite or is_empty_folder):
        raise FileExistsError(
            f"{path} already exists. Pass --force (overwrite=True in Python) to replace it."
        )


def sync(path: Path) -> None:
    """Makes a file's bytes, or the names in a folder, survive a power cut."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A drop folder may not be read, and some network file systems sync no folders.
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise


def create_file(path: Path, mode: int = 0o666) -> BinaryIO:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """A hidden folder on the same file system as `beside`, so that a rename can leave it."""
    parent = beside.absolute().parent
    with TemporaryDirectory(".partial", ".", parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def atomic_output(path: Path, *, is_folder: bool, overwrite: bool) -> Iterator[Path]:
    """Where to build a file, or an empty folder to fill. It becomes `path` if all goes well."""
    _check_output(path, is_folder=is_folder, overwrite=overwrite)
    with scratch_folder(path) as scratch:
        new, old = scratch / "new", scratch / "old"
        if is_folder:
            new.mkdir()
        yield new
        for written in (*new.rglob("*"), new):
            sync(written)
        _check_output(path, is_folder=is_folder, overwrite=overwrite)
        try:
            if is_folder and os.path.lexists(path):  # no rename replaces a full folder
                path.rename(old)
            os.replace(new, path)
        except BaseException:
            if os.path.lexists(old) and not os.path.lexists(path):
                old.rename(path)
            raise
        sync(path.parent)


@contextmanager
def atomic_write(
    path: str | os.PathLike[str], *, overwrite: bool = False, mode: int = 0o666
) -> Iterator[BinaryIO]:
    """Opens a file that takes the name `path` only when the block ends without an error."""
    with (
        atomic_output(Path(path), is_folder=False, overwrite=overwrite) as new,
        create_file(new, mode) as file,
    ):
        yield file

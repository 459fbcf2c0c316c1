"""What the commands that turn files into files share: inputs survive, folders appear whole."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mpcpack.packing.files import refuse_existing, refuse_special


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


def check_folder_output(path: Path, *, overwrite: bool) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if Path.cwd().is_relative_to(path.resolve()):
        raise FileExistsError(
            f"Writing {path} would replace the working folder. Name a new folder instead."
        )
    refuse_special(path)
    is_empty_folder = path.is_dir() and not path.is_symlink() and not any(path.iterdir())
    if not (overwrite or is_empty_folder):
        refuse_existing(path)


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """A hidden folder on the same file system as `beside`, so that a rename can leave it."""
    folder = beside.absolute().with_name(f".{secrets.token_hex(8)}.partial")
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Makes a folder that takes the name `path` only when the block ends without an error."""
    check_folder_output(path, overwrite=overwrite)
    with scratch_folder(path) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        yield new
        check_folder_output(path, overwrite=overwrite)
        try:
            if os.path.lexists(path):
                path.rename(old)
            new.rename(path)
        except BaseException:
            if os.path.lexists(old) and not os.path.lexists(path):
                old.rename(path)
            raise

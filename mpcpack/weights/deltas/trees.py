"""Lists and reads the files on either side of a delta."""

import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from mpcpack.errors import PackError

BLOCK_BYTES = 4 << 20

Progress = Callable[[int, int], object]


def blocks(size: int) -> Iterator[tuple[int, int]]:
    """The offset and the size of each block of that many bytes."""
    return ((start, min(BLOCK_BYTES, size - start)) for start in range(0, size, BLOCK_BYTES))


@dataclass
class Meter:
    """Tells a caller's `progress(done, total)` how many bytes have been handled."""

    progress: Progress | None = None
    total: int = 0
    done: int = 0

    def advance(self, size: int) -> None:
        self.done += size
        if self.progress is not None:
            self.progress(self.done, self.total)


@dataclass(frozen=True)
class File:
    name: str
    path: Path
    size: int
    executable: bool = False

    def read(self, start: int, size: int) -> bytes:
        with self.path.open("rb") as stream:
            stream.seek(start)
            data = stream.read(size)
        if len(data) != size:
            raise PackError(f"{self.path} shrank while it was being read. Run the command again.")
        return data

    def digest(self, meter: Meter) -> str:
        digest = xxhash.xxh3_128()
        for start, size in blocks(self.size):
            digest.update(self.read(start, size))
            meter.advance(size)
        return digest.hexdigest()


@dataclass
class Tree:
    """One file, or all that a folder holds. Links count as what they point to."""

    is_folder: bool
    files: list[File] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def regular_file(path: Path, name: str | None = None) -> File:
    if not path.exists():
        problem = "is a link to nothing" if path.is_symlink() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}.")
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise PackError(f"{path} is not a regular file.")
    return File(name or path.name, path, status.st_size, bool(status.st_mode & stat.S_IXUSR))


def list_tree(root: Path, hidden: bool) -> Tree:
    if not root.is_dir():
        return Tree(is_folder=False, files=[regular_file(root)])
    tree = Tree(is_folder=True)

    def visit(folder: Path, ancestors: tuple[Path, ...]) -> None:
        if folder.resolve() in ancestors:
            raise PackError(f"{folder} links to a folder that holds it. Remove the link.")
        for path in sorted(folder.iterdir()):
            name = path.relative_to(root).as_posix()
            if path.name.startswith(".") and not hidden:
                tree.left_out.append(name)
            elif path.is_dir():
                tree.folders.append(name)
                visit(path, (*ancestors, folder.resolve()))
            else:
                tree.files.append(regular_file(path, name))

    visit(root, ())
    return tree

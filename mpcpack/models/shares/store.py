"""The two-phase commit behind `save_shares`, and the choice of a save in `load_shares`.

    every party writes .rank-R.pending/SAVE ── all have ──> renames it to rank-R.shares

The first rename on any party commits the save: by then every other party holds it, pending or
renamed. Until then every party still holds the save before it. A pending file has a name of its
own and outlives later attempts until one commits, so a run of crashes loses nothing either.

A party holds the lock on its files from before it writes until the save ends. Rank 0 takes its lock
first, so of two jobs exactly one goes on.
"""

import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import crypten

from mpcpack.errors import PackError, explaining
from mpcpack.models.shares.agreement import on_every_party, own_rank
from mpcpack.models.shares.contents import describe, fingerprint
from mpcpack.models.shares.restoring import Restorer
from mpcpack.packing.files import atomic_write, sync
from mpcpack.packing.values import pack_document, unpack_document
from mpcpack.runtime.ranges.watcher import settle
from mpcpack.secret.values import precision
from mpcpack.wire.checks.fingerprints import as_if_opening
from mpcpack.wire.steps import between_hosts, off_the_record

_KIND = "shares"
_VERSION = 2  # version 1 has no dtypes
_SAVE_ID = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}")


class _Files:
    """One party's files."""

    def __init__(self, directory: str | os.PathLike[str], rank: int) -> None:
        self.folder = Path(directory)
        self.current = self.folder / f"rank-{rank}.shares"
        self.pending = self.folder / f".rank-{rank}.pending"
        self._lock = self.folder / f".rank-{rank}.lock"

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"{self.folder} is a file. Name a folder for the shares.")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        while True:
            with open(self._lock, "ab", opener=partial(os.open, mode=0o600)) as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise PackError(
                        f"Another job is saving shares to {self.folder}, so this save was not "
                        "made. Give each job a folder of its own."
                    ) from None
                except OSError:
                    pass  # a file system without locks can still hold one job's saves
                if not self._is_lock(lock.fileno()):
                    continue  # its last holder removed it meanwhile
                try:
                    yield
                finally:
                    self._lock.unlink(missing_ok=True)
                return

    def _is_lock(self, descriptor: int) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(descriptor), self._lock.stat())
        return False

    def write_pending(self, save: str, packed: bytes) -> None:
        self.pending.mkdir(mode=0o700, exist_ok=True)
        with atomic_write(self.pending / save, mode=0o600) as stream:
            stream.write(packed)
        sync(self.folder)

    def commit(self, save: str) -> None:
        os.replace(self.pending / save, self.current)
        sync(self.folder)
        shutil.rmtree(self.pending)

    def pending_saves(self) -> list[str]:
        return [path.name for path in self.pending.glob("*") if _SAVE_ID.fullmatch(path.name)]


def _this_party(caller: str) -> dict[str, int]:
    rank, world_size = own_rank(caller), crypten.communicator.get().get_world_size()
    return {"rank": rank, "world_size": world_size, "precision_bits": precision()}


def save_shares(value: Any, directory: str | os.PathLike[str]) -> None:
    """Replaces the save in `directory` with this party's shares of `value`. All parties call it.

    `value` is a shared tensor, a CrypTen model, an encrypted torch module, an optimizer, or lists,
    tuples and dicts of these and of plain values.

    The parties may share one directory or have one each. A crash at any point leaves a whole save,
    the previous one or this one, and an error is raised on every party. Shares that step checks
    would refuse to open are a DesyncError, and are not saved.
    """
    party = _this_party("save_shares")
    settle()
    contents: dict[str, Any] = {}
    shared: list[Any] = []

    def propose() -> dict[str, Any]:
        contents.update(describe(value, shared))
        # From the operating system: a seeded job would repeat the ids of its last run.
        save = f"{time.time_ns():016x}-{secrets.token_hex(16)}"
        return {"save": save, "layout": [party["precision_bits"], fingerprint(contents)]}

    proposals = on_every_party(propose)
    for rank, proposal in enumerate(proposals):
        if proposal["layout"] != proposals[0]["layout"]:
            raise PackError(
                f"Ranks 0 and {rank} are saving different things: their shared tensors differ in "
                "number, key, shape or precision. Pass the same value on every party. If only its "
                "source knows a secret's shape, all must share it with broadcast_size=True."
            )
    with off_the_record(), as_if_opening(shared):
        crypten.communicator.get().barrier()
    save = proposals[0]["save"]
    if not _SAVE_ID.fullmatch(save):
        raise PackError("Rank 0 proposed a malformed name for the save.")
    document = {"version": _VERSION, "save": save, **party, **contents}

    def files() -> _Files:  # built inside each step, where a bad path reaches all parties
        return _Files(directory, party["rank"])

    def write() -> None:
        if party["rank"] != 0:
            held.enter_context(files().locked())
        files().write_pending(save, pack_document(_KIND, document))

    def commit() -> None:
        files().commit(save)
        if party["rank"] != 0:
            held.close()

    with ExitStack() as held:
        with off_the_record():
            on_every_party(lambda: None if party["rank"] else held.enter_context(files().locked()))
        on_every_party(write, undo=lambda: (files().pending / save).unlink())
        on_every_party(commit)


def load_shares(directory: str | os.PathLike[str], model: Any = None) -> Any:
    """Gives back what `save_shares` was given. All parties call it.

    A saved model is rebuilt, or loaded into `model`, encrypted or not, which then takes its place
    in the result; for several models, pass a list. With no save on any party this raises
    FileNotFoundError. Files that do not belong together or to this job raise PackError.
    """
    party = _this_party("load_shares")
    documents: dict[str, dict[str, Any]] = {}
    restorers: list[Restorer] = []

    def survey() -> dict[str, Any]:
        files = _Files(directory, party["rank"])
        current = _read(files.current) if files.current.exists() else {}
        if current:
            documents[current["save"]] = current
        return {
            "path": files.current.name if between_hosts() else str(files.current),
            "current": current.get("save"),
            "world_size": current.get("world_size"),
            "pending": files.pending_saves(),
        }

    save = _choose(on_every_party(survey))

    def prepare() -> str:
        files = _Files(directory, party["rank"])
        path = files.current if save in documents else files.pending / save
        document = documents.get(save) or _read(path)
        _check_origin(document, party, path)
        if document["save"] != save:
            raise PackError(f"{path} holds another save than its name says.")
        with explaining(f"Cannot load {path}. ", PackError):
            restorers.append(Restorer(document, model))
        return restorers[0].fingerprint

    for rank, layout in enumerate(layouts := on_every_party(prepare)):
        if layout != layouts[0]:
            raise PackError(
                f"The files of ranks 0 and {rank} name the same save, but their shares differ in "
                "number, key, shape or precision. One was altered; restore it."
            )
    return restorers[0].restore()


def _read(path: Path) -> dict[str, Any]:
    with explaining(f"Cannot load {path}. ", PackError):
        document = unpack_document(path.read_bytes(), _KIND)
    fields = document if isinstance(document, dict) else {}
    if type(fields.get("version")) is not int or not 1 <= fields["version"] <= _VERSION:
        raise PackError(f"{path} is not in version 1 or {_VERSION} of the format. Upgrade mpcpack.")
    numbers = [fields.get(key) for key in ("rank", "world_size", "precision_bits")]
    is_named = type(fields.get("save")) is str and _SAVE_ID.fullmatch(fields["save"])
    if not is_named or not all(type(n) is int and 0 <= n < 2**31 for n in numbers):
        raise PackError(f"Cannot load {path}. It does not say which save and party it is from.")
    return document


def _choose(surveys: list[dict[str, Any]]) -> str:
    """The newest save that some party has committed and all parties hold."""
    committed = {each["current"] for each in surveys} - {None}
    if not committed:
        raise FileNotFoundError(f"No party has saved shares: {surveys[0]['path']} does not exist.")
    if whole := committed.intersection(*({each["current"], *each["pending"]} for each in surveys)):
        return max(whole)
    for rank, each in enumerate(surveys):
        if each["world_size"] not in (None, len(surveys)):
            raise PackError(f"On rank {rank}: {_other_world(each['path'], each, len(surveys))}")
    holdings = "; ".join(
        f"rank {rank} has save {each['current'][-8:]} in {each['path']}"
        if each["current"]
        else f"rank {rank} is missing {each['path']}"
        for rank, each in enumerate(surveys)
    )
    problem = "come from different saves" if len(committed) > 1 else "are incomplete"
    raise PackError(f"The shares {problem}: {holdings}. Restore every party's file of one save.")


def _other_world(path: object, saved: dict[str, Any], world_size: int) -> str:
    return (
        f"{path} was saved with world size {saved['world_size']}, and this job has {world_size} "
        f"parties. Resume with world_size={saved['world_size']}."
    )


def _check_origin(document: dict[str, Any], party: dict[str, int], path: Path) -> None:
    if document["world_size"] != party["world_size"]:
        raise PackError(_other_world(path, document, party["world_size"]))
    if document["rank"] != party["rank"]:
        raise PackError(
            f"{path} holds the shares of rank {document['rank']}. Give each rank its own file."
        )
    if (bits := document["precision_bits"]) != party["precision_bits"]:
        raise PackError(
            f"{path} was saved at a precision of {bits} bits, and this job uses "
            f"{party['precision_bits']}. Resume with config={{'encoder.precision_bits': {bits}}}."
        )

"""The one secret that a cluster's hosts hold, and the roster that follows from it."""

import codecs
import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path

from mpcpack.packing.files import create_file, scratch_folder, sync
from mpcpack.runtime.hosts.tls import keys
from mpcpack.runtime.hosts.tls.roster import Address, Member, Roster, log, warn_if_readable
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.options import MAX_WORLD_SIZE

NOWHERE = Address("", 0)
_LEAST_BYTES, _MOST_BYTES = 16, 1 << 16
_SEED_BYTES = 32


class CommonSecret:
    """Each rank's key follows from it, so the hosts have only their addresses left to learn."""

    def __init__(self, file: str | os.PathLike[str] | None) -> None:
        self.file = _default_file() if file is None else Path(file).expanduser().absolute()
        try:
            if not os.path.lexists(self.file):
                if file is None:
                    self.file.parent.mkdir(0o700, parents=True, exist_ok=True)
                _create(self.file)
            secret = _read(self.file)
        except OSError as error:
            raise ValueError(
                f"Cannot read or make the cluster's secret {self.file}: {error.strerror}. Name "
                "another file with --secret (secret=)."
            ) from None
        warn_if_readable(self.file)
        # Whoever connects sees a certificate, and could test guesses of a typed secret against it.
        size = _SEED_BYTES * (MAX_WORLD_SIZE + 1)
        seeds = hashlib.scrypt(secret, salt=b"mpcpack cluster", n=1 << 14, r=8, p=1, dklen=size)
        self._identities = [
            keys.from_seed(seeds[start : start + _SEED_BYTES])
            for start in range(0, size, _SEED_BYTES)
        ]

    def roster(self, rank: int, world_size: int, addresses: list[Address]) -> Roster:
        members = tuple(
            Member(party_name(place, world_size), address, self._identities[place][1])
            for place, address in enumerate(addresses)
        )
        return Roster(members, world_size, rank, self._identities[rank][0], self.file)


def _default_file() -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    return (folder if folder.is_absolute() else Path.home() / ".config") / "mpcpack" / "secret"


def _create(file: Path) -> None:
    """Of many hosts that start at once, one wins: a link is atomic, on NFS too."""
    with scratch_folder(file) as scratch, suppress(FileExistsError):
        with create_file(scratch / "new", 0o600) as new:
            new.write(f"{secrets.token_hex(32)}\n".encode())
        sync(scratch / "new")
        os.link(scratch / "new", file)
        log.warning("mpcpack: made the secret %s. Every host of the cluster needs this file.", file)


def _read(file: Path) -> bytes:
    """An editor or a shell may have added a byte order mark or a line end to a copy."""
    with file.open("rb") as opened:
        content = opened.read(_MOST_BYTES)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "backslashreplace").encode()
    secret = b" ".join(content.removeprefix(codecs.BOM_UTF8).split())
    if len(secret) < _LEAST_BYTES:
        raise ValueError(
            f"The secret in {file} has {len(secret)} bytes, and needs {_LEAST_BYTES} or more so "
            "that nobody can guess it. Delete the file, and a random one is made."
        )
    return secret

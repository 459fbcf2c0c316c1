"""The file that says who takes part in a job, where each is, and by which certificate."""

import ipaddress
import logging
import os
import re
import ssl
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from mpcpack.errors import explaining
from mpcpack.runtime.hosts.tls import keys
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.options import MAX_WORLD_SIZE

_FIELDS = ("name", "address", "certificate")
_ADDRESS = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,9})?)?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_TABLES_HINT = "Begin each party with [[party]], and the dealer with [dealer]."

log = logging.getLogger("mpcpack")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Member(NamedTuple):
    name: str
    address: Address
    certificate: bytes  # DER
    certificate_file: Path | None = None


@dataclass(frozen=True)
class Roster:
    """A roster as one of its members holds it. The dealer, if there is one, comes last."""

    members: tuple[Member, ...]
    world_size: int
    rank: int
    key: bytes = field(repr=False)
    secret_file: Path | None = None  # of a cluster, whose members have no names

    @property
    def own(self) -> Member:
        return self.members[self.rank]

    @property
    def has_dealer(self) -> bool:
        return len(self.members) > self.world_size

    @property
    def peers(self) -> list[int]:
        return [rank for rank in range(len(self.members)) if rank != self.rank]

    def title(self, rank: int) -> str:
        name = self.members[rank].name
        return name if self.secret_file else f"{party_name(rank, self.world_size)} ({name})"

    def facts(self) -> dict[str, str]:
        """What must be the same in every copy. Comments, layout and file names need not be."""
        facts = {}
        for rank, member in enumerate(self.members):
            of = f"of {party_name(rank, self.world_size)}"
            facts[f"roster: name {of}"] = member.name
            facts[f"roster: address {of}"] = str(member.address)
            facts[f"roster: certificate {of}"] = keys.fingerprint(member.certificate)
        return facts


def load_roster(file: str | os.PathLike[str], key: str | os.PathLike[str]) -> Roster:
    """Raises ValueError, with the cause, for anything that is amiss in either file."""
    with explaining(f"The roster {file}: ", ValueError):
        members, world_size = _read_members(Path(file))
    private, own = keys.read_key(Path(key))
    ranks = [rank for rank, one in enumerate(members) if keys.public_key(one.certificate) == own]
    if not ranks:
        raise ValueError(
            f"The key {key} belongs to none of the certificates in {file}, which are those of "
            f"{', '.join(member.name for member in members)}. List the .crt that was made with it."
        )
    try:
        keys.present(
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), private, members[ranks[0]].certificate
        )
    except ssl.SSLError as error:
        raise ValueError(
            f"TLS does not take the key {key} and its certificate ({error.reason}). Make new ones "
            "with `mpcpack keygen`."
        ) from None
    warn_if_readable(key)
    return Roster(members, world_size, ranks[0], private)


def warn_if_readable(file: str | os.PathLike[str]) -> None:
    if os.stat(file).st_mode & 0o077:
        log.warning("mpcpack: other users of this host can read %s. Run chmod 600 on it.", file)


def parse_address(text: object) -> Address:
    match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
    if match is None or not _is_host(match["host"], match["v6"]):
        raise ValueError(
            f'the address {text!r} is not of the form "alice.example:7001", "192.0.2.1:7001" or, '
            'for IPv6, "[2001:db8::1]:7001".'
        )
    host = (match["host"] or match["v6"]).lower()
    if match["port"] is None:
        raise ValueError(f'the address {text!r} has no port. Write "{Address(host, 7001)}".')
    if not 0 < int(match["port"]) < 65536:
        raise ValueError(f"the port in {text!r} must be from 1 to 65535.")
    return Address(host, int(match["port"]))


def _is_host(name: str | None, v6: str) -> bool:
    try:
        if name is None:
            ipaddress.IPv6Address(v6)
        elif re.fullmatch(r"[0-9.]+", name):  # the resolver would read 010.1 as 8.0.0.1
            ipaddress.IPv4Address(name)
        else:
            name.encode("idna")
    except ValueError:
        return False
    return True


def _read_members(file: Path) -> tuple[tuple[Member, ...], int]:
    tables = _read_toml(file)
    _refuse_unknown(tables, ("party", "dealer"), f" {_TABLES_HINT}")
    parties, dealers = (_entries(tables.get(kind, [])) for kind in ("party", "dealer"))
    if not 1 <= len(parties) <= MAX_WORLD_SIZE:
        raise ValueError(f"it lists {len(parties)} parties, and needs 1 to {MAX_WORLD_SIZE}.")
    if len(dealers) > 1:
        raise ValueError(f"it lists {len(dealers)} dealers, and a job has one.")
    members = []
    for rank, entry in enumerate([*parties, *dealers]):
        name = f" ({entry['name']})" if entry.get("name") else ""
        with explaining(f"{party_name(rank, len(parties))}{name}: ", ValueError):
            members.append(_member(entry, file.absolute().parent))
    for first, second in combinations(members, 2):
        _refuse_alike(first, second)
    return tuple(members), len(parties)


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        text = file.read_text("utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        if "PRIVATE KEY" in text:
            raise ValueError("it is a private key, not a roster.") from None
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().split("\n")[-1]
        hint = _TABLES_HINT if "overwrite" in str(error) else _hint_for(line)
        raise ValueError(f"it is not valid TOML: {error}.\n  {line!r}\n{hint}") from None


def _hint_for(line: str) -> str:
    if not line.replace("\t", " ").isprintable():
        return "The line has an invisible character, as mail and chat programs add. Retype it."
    if line.lstrip().startswith("["):
        return _TABLES_HINT
    if "=" not in line:
        return 'A line is a [table], a key = "value", or a # comment.'
    return 'Put each value in straight quotes, as in name = "alice", and write paths with /.'


def _entries(tables: Any) -> list[dict[str, Any]]:
    entries = tables if isinstance(tables, list) else [tables]
    if not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f"{tables!r} is not a table. {_TABLES_HINT}")
    return entries


def _refuse_unknown(names: Iterable[str], known: Sequence[str], advice: str) -> None:
    for name in names:
        if name not in known:
            guess = get_close_matches(name.lower(), known, n=1, cutoff=0.5)
            hint = f" Did you mean {guess[0]!r}?" if guess else ""
            raise ValueError(f"unknown key {name!r}.{hint}{advice}")


def _member(entry: dict[str, Any], folder: Path) -> Member:
    _refuse_unknown(entry, _FIELDS, " The keys are name, address (with the port) and certificate.")
    for key in _FIELDS:
        if key not in entry:
            raise ValueError(f"the {key} is missing.")
        value = entry[key]
        if not (isinstance(value, str) and value.strip()) or _CONTROL.search(value):
            raise ValueError(f"the {key} must be a line of text in quotes, not {value!r}.")
    address = parse_address(entry["address"])
    if address.host in ("0.0.0.0", "::"):
        raise ValueError(
            f"nobody can connect to {address}. List the address at which the others reach this "
            "host, and pass the local one to --listen."
        )
    file = folder / os.path.expanduser(entry["certificate"].strip())
    return Member(entry["name"].strip(), address, keys.read_certificate(file), file)


def _refuse_alike(first: Member, second: Member) -> None:
    if first.name == second.name:
        raise ValueError(f"the name {first.name!r} is listed twice. Each needs its own.")
    both = f"{first.name} and {second.name} have the same"
    if first.address == second.address:
        raise ValueError(f"{both} address, {first.address}. Each needs a port of its own.")
    if keys.public_key(first.certificate) == keys.public_key(second.certificate):
        raise ValueError(
            f"{both} certificate, so either could pose as the other. Each runs `mpcpack keygen`."
        )

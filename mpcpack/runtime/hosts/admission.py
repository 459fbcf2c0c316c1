"""Decides from the parties' introductions whether a job on several hosts can begin.

Every party appends its introduction to one log and reads the log in order, so all reach the same
verdict. An introduction is JSON: its rank, and the facts on which all must agree.
"""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from mpcpack.compat.settings import flatten
from mpcpack.errors import PartyError, PartyTimeout
from mpcpack.runtime.hosts.peers import printable
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.options import Options

Entry = dict[str, Any]


def agreed_facts(options: Options, config: dict[str, Any]) -> dict[str, Any]:
    settings = dict(flatten(config))
    return {
        "mpcpack version": version("mpcpack"),
        "crypten version": version("crypten"),
        "torch version": version("torch").partition("+")[0],
        "world size": options.world_size,
        "provider": settings.pop("mpc.provider"),
        "engine": options.engine,
        "checks": options.checks,
        **{f"config {key}": value for key, value in settings.items()},
    }


def _name(entry: Entry) -> str:
    return party_name(entry["rank"], entry["facts"]["world size"])


def _processes(entry: Entry) -> int:
    return entry["facts"]["world size"] + (entry["facts"]["provider"] == "TTP")


def _differences(first: Entry, other: Entry) -> list[str]:
    return differences(_name(first), first["facts"], _name(other), other["facts"])


def differences(
    one: str, ours: Mapping[str, Any], other: str, theirs: Mapping[str, Any]
) -> list[str]:
    return [
        printable(f"  {fact}: {ours.get(fact)} on {one}, {theirs.get(fact)} on {other}")
        for fact in {**ours, **theirs}
        if ours.get(fact) != theirs.get(fact)
    ]


def _duplicate(first: Entry, second: Entry) -> PartyError:
    return PartyError(
        f"duplicate rank: {_name(second)} was started twice, on {first['host']} and on "
        f"{second['host']}. Give each party a rank of its own.",
        second["rank"],
    )


def everyone_has_come(log: Sequence[Entry], own: Entry) -> bool:
    """True once the job can begin with `own` in it. Raises if it never will."""
    present: dict[int, Entry] = {}
    for entry in log:
        if "gave_up_after" in entry:
            raise missing(list(present.values()) or [own], entry["gave_up_after"])
        if found := _differences(log[0], entry):
            raise mismatch(found, entry["rank"])
        if entry["rank"] in present:
            raise _duplicate(present[entry["rank"]], entry)
        present[entry["rank"]] = entry
        if len(present) == _processes(entry):
            if found := _differences(log[0], own):
                raise mismatch(found, own["rank"])
            if present[own["rank"]]["id"] != own["id"]:
                raise _duplicate(present[own["rank"]], own)
            return True
    return False


def mismatch(found: list[str], rank: int, advice: str = "Start them all alike.") -> PartyError:
    return PartyError(
        "\n".join(["the parties were started with a mismatch:", *found, advice]), rank
    )


def missing(present: Sequence[Entry], seconds: float) -> PartyTimeout:
    world_size = present[0]["facts"]["world size"]
    absent = sorted(set(range(_processes(present[0]))) - {entry["rank"] for entry in present})
    names = " and ".join(party_name(rank, world_size) for rank in absent)
    hint = f" The dealer is one more process, of rank {world_size}." if world_size in absent else ""
    return PartyTimeout(
        f"missing party: {names} did not join within {seconds:g} s.{hint}", absent[0]
    )

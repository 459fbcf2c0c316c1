"""What a job's messages cost: counted in each rank, then added up."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from mpcpack._text import table
from mpcpack.wire.conditions import NETWORKS, Network, as_network
from mpcpack.wire.sites import Site

Key = TypeVar("Key")

_TABLE_ROWS = 15


class Spent(NamedTuple):
    rounds: int
    bytes: int


class _FrozenMapping(Mapping[str, Spent]):
    """Read-only, and unlike a mapping proxy it can be copied and pickled."""

    def __init__(self, items: dict[str, Spent]) -> None:
        self._items = items

    def __getitem__(self, name: str) -> Spent:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass
class Ledger:
    """One rank's count."""

    rounds: int = 0
    sent: int = 0
    received: int = 0
    link_bytes: int = 0  # each step's largest message, which sets that step's time on a network
    dealer_requests: int = 0
    dealer_bytes: int = 0
    dealer_rounds: int = 0  # latencies spent waiting for the dealer alone
    setup_rounds: int = 0
    setup_bytes: int = 0
    check_rounds: int = 0  # of the equality test between hosts
    # (site, layer) -> [rounds, bytes that this rank sent, bytes that all sent in those steps]
    entries: dict[tuple[Site, str | None], list[int]] = field(default_factory=dict)

    def add(
        self, site: Site, layer: str | None, size: int, sent: int, got: int, total: int
    ) -> None:
        """Counts a step of `total` messages of `size` bytes, of which some were this rank's."""
        self.rounds += 1
        self.sent += size * sent
        self.received += size * got
        self.link_bytes += size
        entry = self.entries.setdefault((site, layer), [0, 0, 0])
        entry[0] += 1
        entry[1] += size * sent
        entry[2] += size * total


@dataclass(frozen=True)
class Cost:
    """The communication of one job. Set-up, checks and the dealer's traffic are counted apart."""

    rounds: int
    bytes: int
    sent: tuple[int, ...]
    received: tuple[int, ...]
    dealer_requests: int
    dealer_bytes: int
    by_line: Mapping[str, Spent]
    by_layer: Mapping[str, Spent]
    _link_bytes: int = field(repr=False)
    _sites: Mapping[str, Site] = field(repr=False)
    _dealer_rounds: int | None = field(default=None, repr=False)  # the first release stored none
    setup_rounds: int = 0
    setup_bytes: int = 0
    check_rounds: int = 0

    def estimate(self, network: Network | str) -> float:
        """The seconds that these messages would add to the job on that network."""
        waits = 2 * self.dealer_requests if self._dealer_rounds is None else self._dealer_rounds
        size = self._link_bytes + self.dealer_bytes + self.setup_bytes // 2  # two send at once
        rounds = self.rounds + self.setup_rounds + self.check_rounds + waits
        return as_network(network).seconds(rounds, size)

    def to_json(self) -> str:
        record: dict[str, object] = {"version": 1}
        for name in (one.name for one in fields(self) if one.repr):
            value = getattr(self, name)
            is_table = isinstance(value, Mapping)
            record[name] = {key: value[key]._asdict() for key in value} if is_table else value
        record["estimated_seconds"] = {name: self.estimate(name) for name in NETWORKS}
        return json.dumps(record, indent=2)

    def __str__(self) -> str:
        estimates = ", ".join(f"{self.estimate(name):,.3f} s on a {name}" for name in NETWORKS)
        blocks = [f"{self.rounds:,} rounds, {self.bytes:,} bytes; about {estimates}"]
        if self.dealer_requests:
            blocks[0] += f"\ndealer: {self.dealer_requests:,} requests, {self.dealer_bytes:,} bytes"
        if self.setup_rounds:
            blocks[0] += f"\nset-up: {self.setup_rounds:,} rounds, {self.setup_bytes:,} bytes"
        if self.check_rounds:
            blocks[0] += f"\nstep checks: {self.check_rounds:,} rounds"
        ranks = [(rank, sent, self.received[rank], "") for rank, sent in enumerate(self.sent)]
        blocks.append(_table(("rank", "sent", "received"), ranks))
        if self.by_line:
            blocks.append(spending_table("line", self.by_line, self._sites))
        if self.by_layer:
            blocks.append(spending_table("layer", self.by_layer, {}))
        return "\n\n".join(blocks)


def _table(titles: tuple[str, str, str], rows: Iterable[tuple[Any, int, int, str]]) -> str:
    cells = [(*titles, ""), *((str(name), f"{a:,}", f"{b:,}", note) for name, a, b, note in rows)]
    return "\n".join(table(cells, right=(1, 2)))


def spending_table(title: str, spending: Mapping[str, Spent], sites: Mapping[str, Site]) -> str:
    ranked = sorted(spending.items(), key=lambda item: (-item[1].bytes, -item[1].rounds))
    shown, rest = ranked[:_TABLE_ROWS], [spent for _, spent in ranked[_TABLE_ROWS:]]
    rows = [(name, *spent, sites[name].source if name in sites else "") for name, spent in shown]
    if rest:
        rounds, size = map(sum, zip(*rest, strict=True))
        rows.append((f"{len(rest)} more", rounds, size, ""))
    return _table((title, "rounds", "bytes"), rows)


def name_sites(sites: Iterable[Site]) -> dict[Site, str]:
    """Short names, but for files that share a base name."""
    sites = list(sites)
    bases = [os.path.basename(file) for file in {site.file for site in sites}]
    return {
        site: str(site) if bases.count(os.path.basename(site.file)) == 1 else "{}:{}".format(*site)
        for site in sites
    }


def _totals(rows: Iterable[tuple[Key, int, int]]) -> dict[Key, Spent]:
    totals: dict[Key, Spent] = {}
    for key, rounds, size in rows:
        before = totals.get(key, Spent(0, 0))
        totals[key] = Spent(before.rounds + rounds, before.bytes + size)
    return totals


def spent_since(ledger: Ledger, earlier: Mapping[Any, list[int]]) -> dict[Site, Spent]:
    """What all parties spent at each line, in this rank's steps since a copy of its entries."""
    pairs = [(key[0], now, earlier.get(key, [0, 0, 0])) for key, now in ledger.entries.items()]
    return _totals((site, a[0] - b[0], a[2] - b[2]) for site, a, b in pairs if a != b)


def _breakdown(shares: Sequence[list[tuple[str | None, int, int]]]) -> Mapping[str, Spent]:
    """Adds up the ranks' (name, rounds, bytes). Ranks spend their rounds side by side."""
    merged: dict[str, Spent] = {}
    for share in shares:
        for name, spent in _totals(share).items():
            if name is not None:
                before = merged.get(name, Spent(0, 0))
                merged[name] = Spent(max(before.rounds, spent.rounds), before.bytes + spent.bytes)
    return _FrozenMapping(merged)


def add_up(ledgers: Sequence[Ledger]) -> Cost:
    """The cost of a job, from every rank's ledger in rank order."""
    itemised = [ledger.entries for ledger in ledgers if ledger.entries]
    # Other hosts keep their lines to themselves, so one rank's view of all bytes stands in.
    column = 1 if len(itemised) > 1 else 2
    names = name_sites({site for entries in itemised for site, _ in entries})
    rows = [[(*key, entry[0], entry[column]) for key, entry in own.items()] for own in itemised]
    return Cost(
        rounds=max(ledger.rounds for ledger in ledgers),
        bytes=sum(ledger.sent for ledger in ledgers),
        sent=tuple(ledger.sent for ledger in ledgers),
        received=tuple(ledger.received for ledger in ledgers),
        dealer_requests=sum(ledger.dealer_requests for ledger in ledgers),
        dealer_bytes=sum(ledger.dealer_bytes for ledger in ledgers),
        setup_rounds=max(ledger.setup_rounds for ledger in ledgers),
        setup_bytes=sum(ledger.setup_bytes for ledger in ledgers),
        check_rounds=max(ledger.check_rounds for ledger in ledgers),
        by_line=_breakdown([[(names[site], r, b) for site, _, r, b in own] for own in rows]),
        by_layer=_breakdown([[(layer, r, b) for _, layer, r, b in own] for own in rows]),
        _link_bytes=max(ledger.link_bytes for ledger in ledgers),
        _dealer_rounds=sum(ledger.dealer_rounds for ledger in ledgers),
        _sites={name: site for site, name in names.items()},
    )

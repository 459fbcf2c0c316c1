"""A limit on the communication of a block of code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mpcpack.wire.conditions import is_number
from mpcpack.wire.cost import name_sites, spending_table, spent_since


def checked_limits(prefix: str, rounds: int | None, size: int | None) -> dict[str, int]:
    limits = {name: n for name, n in (("rounds", rounds), ("bytes", size)) if n is not None}
    for name, most in limits.items():
        if not (is_number(most) and most >= 0):
            raise ValueError(f"{prefix}{name} must be a number, 0 or more, not {most!r}")
    return limits


def excess(spent: Mapping[str, int], limits: Mapping[str, int], phrase: str) -> str:
    """Empty if all is within its limit."""
    return ", and ".join(
        f"{spent[name]:,} {name} where {phrase} {limits[name]:,}"
        for name in ("rounds", "bytes")
        if name in limits and spent[name] > limits[name]
    )


@contextmanager
def cost_budget(*, rounds: int | None = None, bytes: int | None = None) -> Iterator[None]:
    """Inside a party: raises AssertionError if the block takes more rounds or bytes than this.

    Bytes are those that all parties send, each message counted once, in this rank's steps.
    """
    __tracebackhide__ = True
    from mpcpack.wire.steps import current_steps

    if not (limits := checked_limits("cost_budget's ", rounds, bytes)):
        raise TypeError("cost_budget needs a limit: cost_budget(rounds=10, bytes=4096)")
    ledger = current_steps("cost_budget").ledger
    earlier = {key: entry.copy() for key, entry in ledger.entries.items()}
    yield
    spending = spent_since(ledger, earlier)
    totals = {name: sum(getattr(spent, name) for spent in spending.values()) for name in limits}
    if over := excess(totals, limits, "the budget is"):
        names = name_sites(spending)
        by_line = {names[site]: spent for site, spent in spending.items()}
        table = spending_table("line", by_line, {name: site for site, name in names.items()})
        raise AssertionError(f"over budget: {over}\n{table}")

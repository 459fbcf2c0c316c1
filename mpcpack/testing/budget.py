"""A limit on the communication of a block of code."""

from collections.abc import Iterator
from contextlib import contextmanager

from mpcpack.wire.conditions import is_number
from mpcpack.wire.cost import name_sites, spending_table, spent_since


@contextmanager
def cost_budget(*, rounds: int | None = None, bytes: int | None = None) -> Iterator[None]:
    """Inside a party: raises AssertionError if the block takes more rounds or bytes than this.

    Bytes are those that all parties send, each message counted once, in this rank's steps.
    """
    __tracebackhide__ = True
    from mpcpack.wire.steps import current_steps

    limits = {
        name: most for name, most in (("rounds", rounds), ("bytes", bytes)) if most is not None
    }
    if not limits:
        raise TypeError("cost_budget needs a limit: cost_budget(rounds=10, bytes=4096)")
    for name, most in limits.items():
        if not (is_number(most) and most >= 0):
            raise ValueError(f"cost_budget's {name} must be a number, 0 or more, not {most!r}")
    ledger = current_steps("cost_budget").ledger
    earlier = {key: entry.copy() for key, entry in ledger.entries.items()}
    yield
    spending = spent_since(ledger, earlier)
    totals = {name: sum(getattr(spent, name) for spent in spending.values()) for name in limits}
    excess = [
        f"{totals[name]:,} {name} where the budget is {most:,}"
        for name, most in limits.items()
        if totals[name] > most
    ]
    if excess:
        names = name_sites(spending)
        by_line = {names[site]: spent for site, spent in spending.items()}
        table = spending_table("line", by_line, {name: site for site, name in names.items()})
        raise AssertionError(f"over budget: {', and '.join(excess)}\n{table}")

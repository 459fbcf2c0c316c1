"""`join_tables`: the parties learn the outline of each table, and then join them on shares."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import crypten
import numpy as np
import torch
from crypten.common.rng import generate_random_ring_element

from mpcpack import protocols
from mpcpack.compat.dtypes import set_dtype
from mpcpack.errors import RefusedElsewhere
from mpcpack.numerics.simulator import is_simulating
from mpcpack.packing.values import pack_values, unpack_values
from mpcpack.runtime.shipping.calls import PerRank
from mpcpack.secret.comparisons import less
from mpcpack.secret.layout import summed
from mpcpack.secret.steps import from_ring, ring, step
from mpcpack.secret.values import Secret, precision
from mpcpack.tables import matching
from mpcpack.tables.reading import Outline, Table, read

_REFUSED = "refused"


class Rows(dict[Hashable, Secret]):
    """Secret columns by name, which are zero wherever the secret mask `found` is."""

    found: Secret


def join_tables(table: Any, on: Any = None, ignore_case: bool = True) -> Rows:
    """The inner join of the parties' tables, as secret columns. Every party must call this.

    `table` is this party's DataFrame or dict of columns, or None. `on` names its key column, or
    several. Nobody learns which rows matched, or how many. Under `simulate`, which plays every
    party, pass `per_rank(first, second)` as the table.
    """
    __tracebackhide__ = True
    own, bits = _read_own(table, on, bool(ignore_case)), precision()
    outlines = _agreed(_tell({rank: tuple(each.outline) for rank, each in own.items()}))
    # So that no two keys clash in every join, by chance or by design.
    salt = _tell({0: bytes(generate_random_ring_element((2,)).numpy())})[0]
    size = max(1, *(each.rows for each in outlines.values()))
    tables = [
        matching.arranged(own[rank], salt, size, rank)
        if rank in own
        else np.zeros((size, 1 + len(outline.dtypes)), np.int64)
        for rank, outline in outlines.items()
    ]
    repeats = np.array([rank in own and own.pop(rank).repeats for rank in outlines], np.int64)
    repeating = from_ring(repeats, repeats.shape, 0)
    if less(1, summed(repeating, 0)).get_plain_text():
        raise ValueError(
            "Two of the tables repeat a key, and only one may. Give all others one row for each "
            "key, as with drop_duplicates() or groupby(key).sum()."
        )
    dtypes = {name: dtype for each in outlines.values() for name, dtype in each.dtypes.items()}

    @step("join_tables")
    def join(repeating: Secret) -> tuple[Secret, ...]:
        found, columns = matching.join(protocols.current(), tables, ring(repeating)[0])
        return tuple(
            set_dtype(from_ring(column, [size], bits * dtype.is_floating_point), dtype)
            for column, dtype in zip(
                [found, *columns.T], [torch.bool, *dtypes.values()], strict=True
            )
        )

    found, *columns = join(repeating)
    rows = Rows(zip(dtypes, columns, strict=True))
    rows.found = found
    return rows


def _read_own(table: Any, on: Any, ignore_case: bool) -> dict[int, Table]:
    communicator, own = crypten.communicator.get(), {}
    ranks = range(communicator.get_world_size()) if is_simulating() else [communicator.get_rank()]
    if is_simulating() and not (isinstance(table, PerRank) and len(table.values) == len(ranks)):
        raise ValueError(f"A simulation plays every party: pass per_rank of {len(ranks)} tables.")
    try:
        for rank in ranks:
            given, keys = (x.values[rank] if isinstance(x, PerRank) else x for x in (table, on))
            if given is not None:
                own[rank] = read(given, keys, ignore_case, precision())
    except Exception:
        _tell(dict.fromkeys(ranks, _REFUSED))
        raise
    return own


def _tell(own: dict[int, Any]) -> list[Any]:
    """What each rank has under its own number, or None."""
    communicator = crypten.communicator.get()
    return [
        unpack_values(communicator.broadcast_obj(pack_values(own.get(rank)), rank))
        for rank in range(communicator.get_world_size())
    ]


def _agreed(told: list[Any]) -> dict[int, Outline]:
    if _REFUSED in told:
        rank = told.index(_REFUSED)
        raise RefusedElsewhere(f"The table of rank {rank} was refused. Its own error says why.")
    outlines = {rank: Outline(*each) for rank, each in enumerate(told) if each is not None}
    if len(outlines) < 2:
        raise ValueError(f"A join takes two tables or more, and the parties gave {len(outlines)}.")
    for field, what in ("key_columns", "as many key columns"), ("ignore_case", "one ignore_case"):
        given = {rank: getattr(each, field) for rank, each in outlines.items()}
        if len(set(given.values())) > 1:
            raise ValueError(f"All tables need {what}, but by rank the parties gave {given}.")
    for name, count in Counter(name for each in outlines.values() for name in each.dtypes).items():
        if count > 1:
            raise ValueError(
                f"{count} tables have a column {name!r}. Rename or drop it in all but one, or add "
                "it to `on` if it is part of the key."
            )
    return outlines

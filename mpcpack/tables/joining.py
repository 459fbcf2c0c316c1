"""`join_tables`: the parties learn the outline of each table, and then join them on shares."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import crypten
import numpy as np
import torch
from crypten.common.rng import generate_random_ring_element

from mpcpack import protocols
from mpcpack.compat.dtypes import set_dtype
from mpcpack.errors import RefusedElsewhere
from mpcpack.numerics.simulation.simulator import is_simulating
from mpcpack.packing import pack_values, unpack_values
from mpcpack.runtime.shipping.calls import PerRank
from mpcpack.secret.comparisons import less
from mpcpack.secret.layout import summed
from mpcpack.secret.values import Secret, from_ring, precision, reinterpret, ring, step
from mpcpack.tables import matching
from mpcpack.tables.reading import Table, read


class Rows(dict[Hashable, Secret]):
    """Secret columns by name, which are zero wherever the secret mask `found` is."""

    found: Secret

    def __missing__(self, name: Hashable) -> Secret:
        raise KeyError(
            f"The join has the columns {list(self)}, but no {name!r}. Keys are left out."
        )


class _Outline(NamedTuple):
    """All that the other parties are told of a table."""

    rows: int
    key_columns: int
    dtypes: dict[Hashable, torch.dtype]
    ignore_case: bool


def join_tables(table: Any, on: Any = None, ignore_case: bool = True) -> Rows:
    """The inner join of the parties' tables, as secret columns. Every party must call this.

    `table` is this party's DataFrame or dict of columns, or None. `on` names its key column, or
    several. Nobody learns which rows matched, or how many. Under `simulate`, which plays every
    party, pass `per_rank(first, second)` as the table.
    """
    __tracebackhide__ = True
    communicator, bits = crypten.communicator.get(), precision()
    ranks = range(communicator.get_world_size())
    played = ranks if is_simulating() else [communicator.get_rank()]
    if len(played) > 1 and not isinstance(table, PerRank):
        raise ValueError(
            "A simulation plays every party: pass per_rank(first, second) as the table."
        )
    own: dict[int, Table] = {}
    try:
        for rank in played:
            if (given := _of_rank(table, rank, len(ranks))) is not None:
                own[rank] = read(given, _of_rank(on, rank, len(ranks)), ignore_case, bits)
    except Exception:
        _tell(dict.fromkeys(played, "refused"))
        raise
    told = _tell({rank: _outline(own.get(rank), bool(ignore_case)) for rank in played})
    outlines = _agreed(told)
    salt = communicator.broadcast_obj(_new_salt(), 0)
    size = max(1, *(each.rows for each in outlines.values()))
    tables, repeats = [], np.zeros(len(outlines), np.int64)
    for number, (rank, outline) in enumerate(outlines.items()):
        cells = np.zeros((size, 1 + len(outline.dtypes)), np.int64)
        if rank in own:
            keys, _, columns, repeats[number] = own.pop(rank)
            cells[:, 0] = matching.hashed(keys, salt, size, number, len(outlines))
            for place, column in enumerate(columns.values(), 1):
                is_real = column.dtype.kind == "f"
                cells[: len(column), place] = np.rint(column * 2.0**bits) if is_real else column
            cells = cells[cells[:, 0].argsort(kind="stable")]
        tables.append(from_ring(cells, cells.shape, 0))
    repeating = from_ring(repeats, repeats.shape, 0)
    if less(1, summed(repeating, 0)).get_plain_text():
        raise ValueError(
            "Two of the tables repeat a key, and only one may. Give all others one row for each "
            "key, as with drop_duplicates() or groupby(key).sum()."
        )
    dtypes = {name: dtype for each in outlines.values() for name, dtype in each.dtypes.items()}
    found, *joined = _join(repeating, *tables)
    rows = Rows(
        (name, set_dtype(reinterpret(column, bits * dtype.is_floating_point), dtype))
        for (name, dtype), column in zip(dtypes.items(), joined, strict=True)
    )
    rows.found = set_dtype(found, torch.bool)
    return rows


@step("join_tables")
def _join(repeating: Secret, *tables: Secret) -> tuple[Secret, ...]:
    shares = [ring(table)[0] for table in tables]
    columns, found = matching.join(protocols.current(), shares, ring(repeating)[0])
    return tuple(from_ring(column, [len(found)], 0) for column in (found, *columns.T))


def _of_rank(value: Any, rank: int, world_size: int) -> Any:
    if not isinstance(value, PerRank):
        return value
    if len(value.values) != world_size:
        raise ValueError(f"per_rank got {len(value.values)} values for {world_size} parties.")
    return value.values[rank]


def _new_salt() -> bytes:
    """So that no two keys clash in every join, by chance or by design."""
    return bytes(generate_random_ring_element((2,)).numpy())


def _outline(table: Table | None, ignore_case: bool) -> Sequence[Any] | None:
    if table is None:
        return None
    dtypes = {name: torch.tensor(column[:0]).dtype for name, column in table.columns.items()}
    return len(table.keys), table.key_columns, dtypes, ignore_case


def _tell(own: dict[int, Any]) -> list[Any]:
    communicator = crypten.communicator.get()
    return [
        unpack_values(communicator.broadcast_obj(pack_values(own.get(rank)), rank))
        for rank in range(communicator.get_world_size())
    ]


def _agreed(told: list[Any]) -> dict[int, _Outline]:
    if "refused" in told:
        rank = told.index("refused")
        raise RefusedElsewhere(
            f"The table of rank {rank} cannot be joined. Its own error says why."
        )
    outlines = {rank: _Outline(*each) for rank, each in enumerate(told) if each is not None}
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

"""`join_tables` beside `pandas.merge`."""

from decimal import Decimal
from functools import reduce

import numpy as np
import pandas
import pytest
import torch

import mpcpack
from mpcpack import per_rank
from mpcpack.testing import assert_no_leak


def joined(table, on="id", **options):
    """The rows of the join, in order, after a check that all others are zero."""
    rows = mpcpack.join_tables(table, on=on, **options)
    found = rows.found.get_plain_text().bool()
    columns = [column.get_plain_text() for column in rows.values()]
    assert not any(column[~found].any() for column in columns)
    cells = [column[found].tolist() for column in columns]
    return sorted(zip(*cells, strict=True)) if cells else int(found.sum())


def simulated(*tables, on="id", **options):
    def party(table):
        return joined(table, on, **options)

    return mpcpack.simulate(party, per_rank(*tables), world_size=len(tables))


def random_tables(seed, count):
    """Any one of them may repeat keys, and all have empty ones."""
    random, tables = np.random.default_rng(seed), []
    repeating = random.integers(count + 1)
    for number in range(count):
        size = random.choice([0, 1, 7, 16, 20, 23], p=[0.05, 0.05, 0.2, 0.2, 0.25, 0.25])
        ids = random.choice(24, size, replace=number == repeating)
        columns = {
            f"real{number}": random.integers(-(2**44), 2**44, size) / 16,
            f"whole{number}": random.integers(1 - 2**62, 2**62, size),
            f"flag{number}": random.random(size) < 0.5,
        }
        kept = {name: column for name, column in columns.items() if random.random() < 0.7}
        keys = pandas.Series([f"c{id}" if id > 2 else None for id in ids], dtype=object)
        tables.append(pandas.DataFrame({"id": keys, **(kept or columns)}))
    return tables


def by_pandas(tables):
    merged = reduce(pandas.merge, [table.dropna() for table in tables if table is not None])
    return sorted(merged.drop(columns="id").itertuples(index=False, name=None))


@pytest.mark.parametrize(
    ("world_size", "options", "cases"),
    [(2, {}, 12), (3, {}, 6), (2, {"provider": "2PC"}, 3), (2, {"engine": "crypten"}, 2)],
)
def test_random_tables_join_as_in_pandas(warm, world_size, options, cases):
    tables = [random_tables(seed, world_size) for seed in range(cases)]
    tables += [[None, *random_tables(1, 2)]] * (world_size == 3)
    own = per_rank(*zip(*tables, strict=True))
    results = warm(world_size, **options).run(lambda own: list(map(joined, own)), own)
    assert results == [list(map(by_pandas, tables))] * world_size
    assert any(results[0])


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_simulation_joins_as_pandas_does(count):
    for seed in range(20):
        tables = random_tables(seed, count)
        assert simulated(*tables) == by_pandas(tables), seed


def test_keys_match_however_they_are_spelt():
    long = 10**5000
    left = {"id": [7, " Zoë\t", "STRASSE", "ａｂ", long, long + 1, "007", "", " ", None]}  # noqa: RUF001
    right = ["7", "ZOE\u0308", "Straße", "ab\u00a0", "1" + "0" * 5000, 8, "", pandas.NA, np.nan]
    right = {"key": right, "row": range(len(right))}
    on = per_rank("id", "key")
    assert simulated(left, right, on=on) == [(0,), (1,), (2,), (3,), (4,)]
    assert simulated(left, right, on=on, ignore_case=False) == [(0,), (3,), (4,)]


def test_a_key_of_several_columns_needs_every_part():
    left = {"a": ["x", "xy", "x", "z"], "b": ["yz", "z", None, 1], "row": [0, 1, 2, 3]}
    right = pandas.DataFrame({"b": ["z", None, "1"], "a": pandas.Categorical(["xy", "x", "Z"])})
    assert simulated(left, right, on=["a", "b"]) == [(1,), (3,)]
    assert simulated({"id": torch.arange(3)}, {"id": np.arange(1, 9, dtype=np.uint8)}) == 2


def test_columns_of_any_numeric_type_keep_their_digits():
    table = {
        "id": [1],
        "nullable": pandas.array([40123456789012345], "Int64"),
        "money": [Decimal("7654321.25")],
        "small": np.array([-128], np.int8),
        "tensor": torch.tensor([0.5]),
    }
    assert simulated(table, {"id": [1]}) == [(40123456789012345, 7654321.25, -128, 0.5)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"id": [1.0, np.nan]}, "'id' holds floats.*dtype="),
        ({"id": [True]}, "'id' holds a bool"),
        ({"id": ["ab", "AB"]}, "'id'.*letter case.*ignore_case=False"),
        ({"ID": [1]}, "no key column 'id', only.*ID"),
        ({"id": [1, 2], "x": [1, None]}, "'x' has an empty cell at position 1.*fillna"),
        ({"id": [1], "x": pandas.array([None], "Int64")}, "'x' has an empty cell"),
        ({"id": [1], "x": np.ma.array([5], mask=True)}, "'x' has an empty cell"),
        ({"id": [1], "x": ["12"]}, "'x' holds text.*to_numeric"),
        ({"id": [1], "x": pandas.to_datetime(["2020-01-01"])}, "'x' holds a Timestamp"),
        ({"id": [1], "x": np.array(["2020-01-01"], "M8[ns]")}, "'x' holds a datetime64"),
        ({"id": [1], "x": [np.inf]}, "'x' has a value of"),
        ({"id": [1], "x": [2**63]}, "'x' has a value of"),
        ({"id": [1], "x": np.ones((1, 2))}, "'x' has 2 axes"),
        ({"id": [1], "x": [1, 2]}, "'x' has 2"),
        (pandas.DataFrame([[1, 2, 3]], columns=["id", "x", "x"]), "two columns named 'x'"),
        ({"id": [1], "y": [1]}, "2 tables have a column 'y'. Rename"),
        ({"id": [3, "3"]}, "Two of the tables repeat a key"),
        (None, "two tables or more"),
    ],
)
def test_a_table_that_cannot_be_joined_is_told_why(table, message):
    with pytest.raises(ValueError, match=message):
        simulated(table, {"id": [1, 1], "y": [1, 2]})


def test_a_refusal_names_the_column_on_its_owner_alone_and_the_job_goes_on(warm):
    def party(table):
        with pytest.raises(ValueError) as caught:
            joined(table)
        return str(caught.value), joined({"id": table["id"]})

    tables = per_rank({"id": [1, 2]}, {"id": [2], "diagnosis": ["flu"]})
    (elsewhere, count), (at_owner, _) = warm().run(party, tables)
    assert "diagnosis" in at_owner and "flu" not in at_owner
    assert "rank 1" in elsewhere and "diagnosis" not in elsewhere
    assert count == 1
    with pytest.raises(mpcpack.PartyError, match="'diagnosis' holds text"):
        warm().run(joined, tables)


def test_parties_that_would_compare_keys_differently_are_told(warm):
    def party(options):
        for each in options:
            with pytest.raises(ValueError, match="All tables need"):
                joined({"id": [1], "b": [2]}, **each)

    warm().run(party, per_rank([{}, {}], [{"ignore_case": False}, {"on": ["id", "b"]}]))


def test_the_messages_depend_on_the_sizes_alone(warm):
    parties, costs = warm(), set()
    for left, right in ([1, 2, 3], [4, 5]), ([1, 1, 2], [1, 2]), ([1, 2, None], [2, 2]):
        tables = per_rank({"id": left, "x": [5, 6, 7]}, {"id": right})
        parties.run(lambda table: len(mpcpack.join_tables(table, "id")), tables)
        costs.add((parties.cost.rounds, parties.cost.bytes))
    assert len(costs) == 1


@pytest.mark.slow
def test_neither_a_match_nor_a_repeat_nor_a_value_shows():
    def party(secret):
        is_owner = mpcpack.current_party().rank == 0
        table = {"id": secret[0], "x": secret[1]} if is_owner else {"id": [1, 2, 3]}
        mpcpack.join_tables(table, "id")

    first, second = torch.tensor([[1, 1, 2], [5, 6, 7]]), torch.tensor([[7, 8, 9], [0, 0, 0]])
    assert_no_leak(party, first, second, runs=64)

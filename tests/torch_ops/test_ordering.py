"""Sorting and order statistics."""

import crypten
import pytest
import torch

import mpcpack
from mpcpack.protocols import sorting
from mpcpack.testing import assert_no_leak

TIES = torch.tensor([[2.0, -1, 2, 0.5, -1, 2, 7], [0, 0, 0, 0, 0, 0, 0]])
DISTINCT = torch.tensor([[2.5, -1, 2, 0.5, -3, 1e6, 7], [0.25, 0, -1e6, 3, 1, 2, -2]])


def _through(network, rows):
    for stage in network:
        left, right = stage.pairs()
        assert len({*left.tolist(), *right.tolist()}) == 2 * len(left)
        pair = rows[:, left], rows[:, right]
        rows[:, left], rows[:, right] = torch.minimum(*pair), torch.maximum(*pair)
    return rows


def test_the_networks_sort_every_sequence_of_bits(monkeypatch):
    """By the zero-one principle they then sort everything of these lengths."""
    monkeypatch.setattr(sorting, "_MOST_PAIRS", 4)
    for size in range(14):
        rows = (torch.arange(2**size)[:, None] >> torch.arange(size)) & 1
        assert (_through(sorting.sorting_network(size), rows).diff() >= 0).all()
    for size in range(1, 40):
        places, ends = torch.arange(size), torch.combinations(torch.arange(size + 1))
        rows = ((places < ends[:, :1]) | (places >= ends[:, 1:])).long()
        assert (_through(sorting.merging_network(size), rows).diff() >= 0).all()


def test_order_statistics_are_torchs(differences):
    levels = torch.tensor([0, 0.3, 0.75, 1])
    cases = {
        "stable": (lambda x: [x.sort(stable=True, descending=d) for d in (False, True)], TIES),
        "argsort": (lambda x: torch.argsort(x, dim=0, stable=True), TIES),
        "topk": (lambda x: (x.topk(3), torch.topk(x, 1, 0, largest=False)), DISTINCT),
        "median": (lambda x: (x.median(1), x[:, 1:].median()), DISTINCT),
        "kthvalue": (lambda x: x.kthvalue(2, keepdim=True), DISTINCT),
        "quantile": (lambda x: (x.quantile(levels, 1), x.quantile(0.4, 0)), DISTINCT.clamp(-9, 9)),
        "searchsorted": (lambda x: torch.searchsorted(torch.arange(4.0), x), TIES),
        "nothing": (lambda x: (x[:, :0].sort(), x[0, 0].sort(), x[:, :1].sort()), TIES),
    }
    assert differences(cases, atol=1e-3, rtol=1e-4) == {}


@pytest.mark.parametrize(("bits", "precision"), [(43, 16), (46, 16), (62, 0)])
def test_sorting_is_stable_over_the_whole_range_of_comparisons(parties, bits, precision):
    ids = torch.randint(1 - 2**bits, 2**bits, [700], generator=torch.Generator().manual_seed(0))
    ids = torch.cat([ids, ids[:200], ids[:100] + 1])

    def party():
        x = crypten.cryptensor(ids, precision=precision)
        return [x.sort(descending=down).indices.get_plain_text().long() for down in (False, True)]

    expected = [ids.argsort(stable=True, descending=down) for down in (False, True)]
    torch.testing.assert_close(parties.run(party)[0], expected)


def test_a_stage_that_is_split_sorts_the_same(monkeypatch):
    monkeypatch.setattr(sorting, "_MOST_PAIRS", 2)
    found = mpcpack.simulate(lambda x: x.sort().indices, TIES)
    assert torch.equal(found, TIES.argsort(stable=True))


def _by_sorting(function):
    """Small cases take the way of large ones."""

    def forced(*inputs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("mpcpack.secret.indexing.costs", lambda *_: (1, 0))
            patch.setattr("mpcpack.torch_ops.operators.ordering._PAIRS_PER_VALUE", 0)
            return function(*inputs)

    return forced


@pytest.mark.parametrize("sorts", [False, True])
def test_secret_indices_and_their_gradients_are_torchs(differences, sorts):
    generator = torch.Generator().manual_seed(0)
    size, count = 5 + sorts, 9  # another shape, and so another plan
    x, values = (torch.randn(rows, 3, generator=generator) for rows in (size, count))
    index = torch.randint(size - 1, [count, 3], generator=generator)
    line, ids = index[:, 0], torch.arange(size) * 2**39

    def reduced(reduce, **options):
        return lambda x, i, v: x.scatter_reduce(0, i, v, reduce, **options), x, index, values

    cases = {
        "rows": (lambda x, i: (x[i], x[i - size], x[i[0, 0] - 1]), x, index),
        "public table": (lambda i: (x.index_select(0, i), torch.embedding(ids[:, None], i)), line),
        "gather": (lambda x, i: (x.gather(0, i[:, :2]), x.T.gather(1, i.T)), x, index),
        "pairs": (lambda x, i, j: (x[i, j], x[i[:, None], j[:2] - 3]), x, line, line % 3),
        "one public": (lambda v, j: (v[torch.arange(count), j], v.T[j, [-1]]), values, line % 3),
        "apart": (lambda x, i: x.expand(2, -1, -1).transpose(0, 1)[i, :, i % 3], x, line),
        "index_add": (lambda x, i, v: x.T.index_add(1, i, v.T, alpha=2), x, line, values),
        "scatter_add": (lambda x, i, v: x.scatter_add(0, i[:, :2], v[:, :2]), x, index, values),
        "scatter": (lambda x, i, v: x.scatter(0, i, v.detach()), x, index, values),
        "index_copy": (lambda x, i: x.index_copy(0, i, 2 * x), x, x[:, 0].argsort()),
        "index_put": (lambda x, i, v: x.index_put((i - 1, i % 3), v[:, 0], True), x, line, values),
        "index_fill": (lambda x, i: x.index_fill(0, i[:2] - size, 7), x, line),
        **{reduce: reduced(reduce) for reduce in ("amax", "prod", "mean")},
        "amin": reduced("amin", include_self=False),
        "large": (lambda i: ids.scatter_reduce(0, i, -ids[line], "amax", include_self=False), line),
        "search": (
            lambda i: [torch.searchsorted(i.sort().values, i, right=r) for r in (False, True)],
            index.T.contiguous(),
        ),
        "isin": (lambda a, b: (torch.isin(a, b), torch.isin(ids, b, invert=True)), ids, ids[line]),
    }
    if sorts:
        cases = {name: (_by_sorting(function), *data) for name, (function, *data) in cases.items()}
    assert differences(cases) == {}


@pytest.mark.parametrize(
    ("function", "rows", "most_bytes"),
    [
        (lambda x, i: x[:, :10][torch.arange(len(x)), i % 10], 1500, 3e6),
        (lambda x, i: x[i[:100], i[100:200]], 547, 18e6),
        (lambda x, i: x[:, 1][torch.argsort(x[:, 0], stable=True)], 5000, 35e6),
        (lambda x, i: torch.zeros(1000).index_add(0, i, x[:, 0]), 10_000, 35e6),
    ],
    ids=["labels", "pairs", "argsort", "groups"],
)
def test_many_indices_do_not_cost_the_square(parties, function, rows, most_bytes):
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-500, 500, [rows, 547 if rows == 547 else 10], generator=generator) / 4
    index = torch.randint(min(rows, 1000), [rows], generator=generator)

    def party():
        return function(crypten.cryptensor(x), crypten.cryptensor(index)).get_plain_text()

    assert torch.equal(parties.run(party)[0], function(x, index))
    assert parties.cost.bytes < most_bytes


def test_sorting_4096_values_is_within_its_budget(parties):
    data = torch.randint(-500, 500, [4096], generator=torch.Generator().manual_seed(0)) / 4

    def party():
        x = crypten.cryptensor(data)
        return [part.get_plain_text() for part in x.sort()]

    values, indices = parties.run(party)[0]
    assert torch.equal(values, data.sort().values)
    assert torch.equal(indices.long(), data.argsort(stable=True))
    assert parties.cost.rounds <= 320
    assert parties.cost.bytes <= 2500 * len(data)


@pytest.mark.slow
def test_neither_an_order_nor_an_index_shows():
    def party(secret):
        x = crypten.cryptensor(secret, src=0)
        for way in (lambda function: function), _by_sorting:
            way(lambda: (x[x.argsort()], torch.zeros(3).index_add(0, x.long(), x)))()

    first, second = torch.tensor([0.0, 1, 2]), torch.tensor([2.0, 0, 0])
    assert_no_leak(party, first, second, runs=64, engine="native", transport="shm")

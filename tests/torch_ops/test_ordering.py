"""Sorting and order statistics."""

import crypten
import pytest
import torch

from mpcpack.secret import sorting
from mpcpack.testing import assert_no_leak

TIES = torch.tensor([[2.0, -1, 2, 0.5, -1, 2, 7], [0, 0, 0, 0, 0, 0, 0]])
DISTINCT = torch.tensor([[2.5, -1, 2, 0.5, -3, 1e6, 7], [0.25, 0, -1e6, 3, 1, 2, -2]])


def test_the_network_sorts_every_sequence_of_bits():
    """By the zero-one principle it then sorts everything of these lengths."""
    for size in range(14):
        rows = (torch.arange(2**size)[:, None] >> torch.arange(size)) & 1
        for left, right in sorting._stages(size):
            assert len({*left.tolist(), *right.tolist()}) == 2 * len(left)
            pair = rows[:, left], rows[:, right]
            rows[:, left], rows[:, right] = torch.minimum(*pair), torch.maximum(*pair)
        assert (rows.diff() >= 0).all()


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


def test_a_long_row_is_sorted_stably_too(parties):
    def party():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sorting, "_LONGEST_PACKED", 2)
            return [part.get_plain_text() for part in crypten.cryptensor(TIES).sort()]

    values, indices = parties.run(party)[0]
    assert torch.equal(values, TIES.sort().values)
    assert torch.equal(indices.long(), TIES.argsort(stable=True))


@pytest.mark.slow
def test_many_ids_are_matched_by_sorting(parties):
    generator = torch.Generator().manual_seed(0)
    ids, wanted = (torch.randint(-9, 9, [size], generator=generator) * 2**39 for size in (40, 9))
    ids[:12] = ids.min()

    def party():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("mpcpack.torch_ops.operators.ordering._PAIRS_PER_VALUE", 1)
            secret = crypten.cryptensor(ids)
            found = torch.isin(secret, crypten.cryptensor(wanted)), torch.isin(wanted, secret[:1])
            missing = torch.isin(secret.view(8, 5), ids[:3], invert=True)
        return [each.get_plain_text().bool() for each in (*found, missing)]

    expected = torch.isin(ids, wanted), torch.isin(wanted, ids[:1]), (ids != ids[0]).view(8, 5)
    torch.testing.assert_close(parties.run(party)[0], list(expected))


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
        x[x.argsort()]
        torch.zeros(3).index_add(0, x.long(), x)

    first, second = torch.tensor([0.0, 1, 2]), torch.tensor([2.0, 0, 0])
    assert_no_leak(party, first, second, runs=64, engine="native", transport="shm")

"""Step checks, `simulate`, `compare` and the range checks see torch's calls too."""

import crypten
import pytest
import torch
from torch.nn import functional as F

import mpcpack
from mpcpack.numerics import checking_ranges

X = torch.tensor([[0.5, -1.25, 2.0], [3.0, 0.75, -0.5]])
LABELS = torch.tensor([2, 0])


@pytest.mark.parametrize(
    "call",
    [
        lambda x, rank: torch.add(x, X, alpha=1 + rank),
        lambda x, rank: F.linear(x, X * (1 + rank)),
        lambda x, rank: torch.flip(x, [rank]),
        lambda x, rank: torch.diagonal(x, rank),
        lambda x, rank: x.sort(descending=bool(rank)).values,
        lambda x, rank: torch.where(X.gt(rank), x, 0),
        lambda x, rank: torch.full_like(x, rank),
        lambda x, rank: torch.cat([x, X * rank]),
        lambda x, rank: F.conv1d(x, X[None] * rank),
    ],
)
def test_ranks_that_pass_different_arguments_are_stopped(parties, call):
    def party():
        return call(crypten.cryptensor(X), mpcpack.current_party().rank).get_plain_text()

    with pytest.raises(mpcpack.DesyncError, match=r"test_observers\.py"):
        parties.run(party)


def test_a_plan_that_only_one_rank_has_kept_changes_no_step(parties):
    def party():
        from mpcpack.torch_ops import calls

        x = crypten.cryptensor(X)
        torch.clamp(x, X.flip(0))
        if mpcpack.current_party().rank:
            calls._plans.clear()
        return torch.clamp(x, X.flip(0)).get_plain_text()

    assert torch.equal(parties.run(party)[0], X.clamp(X.flip(0)))


def ordinary(x, labels):
    kept = torch.where((x > 0) & (x < 2.5), x**2, x.std())
    return F.cross_entropy(kept, labels), x[labels // 2].median(1), torch.argmax(x, 1)


def with_cryptens_methods(x, labels):
    x = x * 1
    x[x < -1] = 0
    best = torch.where(x > 0, x.argmax(1), -1).gather(1, labels[:, None])
    return best.get_plain_text(), F.one_hot(labels, 3) * (1 - ((x > 0) | (x < -1)))


def test_simulate_gives_torchs_answer():
    got = mpcpack.simulate(ordinary, X, LABELS)
    torch.testing.assert_close(got, ordinary(X, LABELS), atol=1e-3, rtol=0, check_dtype=False)


@pytest.mark.parametrize("function", [ordinary, with_cryptens_methods])
def test_compare_runs_it_all_three_ways(either_engine, function):
    gradients = function is ordinary
    comparison = mpcpack.compare(function, X, LABELS, parties=either_engine, gradients=gradients)
    assert comparison.max_error < 2e-3
    assert comparison.findings == []


def test_compare_follows_adam(parties):
    def fit(x):
        weights = crypten.cryptensor(torch.ones(3), requires_grad=True)
        optimizer = crypten.optim.AdamW([weights], lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            ((x @ weights) ** 2).sum().backward()
            torch.nn.utils.clip_grad_norm_([weights], 1)
            optimizer.step()
        return weights

    comparison = mpcpack.compare(fit, X, parties=parties)
    assert (comparison.plain - 1).abs().min() > 0.1
    assert comparison.max_error < 1e-3
    assert comparison.findings == []


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.exp(x * 20), "torch.exp"),
        (lambda x: torch.log(x), "torch.log"),
        (lambda x: (x * 1e8) ** 2, "Tensor.__pow__"),
        (
            lambda x: torch.linalg.inv(x[:, :1] @ x[:1, :2] * 900 + torch.eye(2) / 4096),
            "torch.linalg.inv",
        ),
    ],
)
def test_a_value_out_of_range_is_blamed_on_the_call(parties, function, name):
    assert mpcpack.compare(function, X, parties=parties).findings[0].operation == name


def test_the_range_checks_name_an_index_that_torch_would_refuse(parties):
    def party():
        with pytest.raises(AssertionError, match=r"torch refuses.*index 3"), checking_ranges():
            crypten.cryptensor(X)[crypten.cryptensor(LABELS + 1)]

    parties.run(party)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, labels: F.cross_entropy(x, labels + 1),
        lambda x, labels: crypten.nn.CrossEntropyLoss()(x, labels + 1),
        lambda x, labels: F.binary_cross_entropy(x.sigmoid(), x),
        lambda x, labels: crypten.nn.BCELoss()(x, x.sigmoid()),
        lambda x, labels: torch.bernoulli(x),
    ],
)
def test_values_that_torch_refuses_are_an_error(call):
    with pytest.raises(mpcpack.RangeError):
        mpcpack.simulate(call, X, LABELS)

"""One function runs on tensors and on secrets. conformance/operators.py has torch's own samples."""

import crypten
import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mpcpack.torch_ops import calls

X = torch.tensor([[0.5, -1.25, 2.0], [3.0, 0.75, -0.5]])
Y = torch.tensor([[1.5, 2.0, -0.25], [-1.0, 4.0, 2.5]])
LABELS = torch.tensor([2, 0])
AGES = torch.tensor([23.0, 35, 41, 58, 64])
SALARIES = torch.tensor([31000.0, 45000, 52000, 78000, 120000])


def test_what_people_first_write_works_on_both_engines(differences, warm):
    cases = {
        "power": (lambda x: (x**2, x**3, 2**x, x.abs() ** 1.5), X),
        "reciprocal": (lambda x: 2 / x, X),
        "std": (lambda x: (x.std(), x.std(1)), X),
        "exp": (torch.exp, X),
        "cross entropy": (F.cross_entropy, X, LABELS),
        "sort": (lambda x: x.sort(), X),
    }
    assert differences(cases) == differences(cases, on=warm(2, engine="crypten", seed=0)) == {}


def test_operands_mix_in_any_order(differences):
    cases = {
        "public first": (lambda x: (Y * x, Y - x, Y / x, Y @ x.T, Y.lt(x), Y.abs() ** x), X),
        "numbers first": (lambda x: (7 // x.detach(), 7 % x.detach(), 1.5 / x, +x), X + 0.01),
        "rounded quotients": (
            lambda x, y: (x.detach() // 0.4, x % 0.4, torch.floor(y / 2)),
            X + 0.03,
            Y,
        ),
        "functions": (lambda x: (torch.add(Y, x, alpha=2), torch.lerp(Y, x, 0.25)), X),
        "methods of a public tensor": (lambda x: (Y.maximum(x), Y.where(x > 0, x)), X),
        "keywords": (lambda x: torch.clamp(input=Y, min=x), X),
        "joins": (lambda x: (torch.cat([Y, x], 1), torch.hstack((x, Y, x))), X),
        "einsum": (lambda x, y: torch.einsum("ij,kj,k->i", x, y, Y[0, :2]), X, Y),
        "doubles": (lambda x: torch.mul(Y.double(), x), X),
        "NumPy numbers": (lambda x: torch.roll(x ** numpy.float32(2), numpy.int64(1)), X),
        "fields": (lambda x: (x.max(1).values, x.min(dim=0, keepdim=True).indices), X),
        "shifts": (lambda i: (i << 3, (i + 5) >> 1), LABELS),
        "masks": (lambda x, y: ((x > 0) & ~(y > 0) | (Y > 3), (x > 0) ^ (Y > 0)), X, Y),
        "where": (lambda x, y: torch.where((x > 0) & (y > 0), x * y, -1.0), X, Y),
        "a shared mask": (lambda x, mask: x.masked_fill(~mask, 2), X, Y > 0),
        "infinities": (lambda x: torch.softmax(x.masked_fill(Y < 0, -torch.inf), 1), X),
    }
    assert differences(cases) == {}


def test_statistics_hold_at_the_sizes_of_real_data(differences):
    table = torch.stack([AGES, SALARIES])
    cases = {
        "z-scores": (lambda x: (x - x.mean()) / x.std(), AGES),
        "variance": (lambda x: (torch.var(x), torch.linalg.norm(x)), SALARIES),
        "squared error": (lambda x: F.mse_loss(x * 2, -SALARIES), SALARIES),
        "covariance": (torch.cov, table),
        "weights, far from zero": (
            lambda x, weights: torch.cov(x, aweights=weights),
            *(AGES + 1e6, SALARIES / 1e5),
        ),
        "correlation": (torch.corrcoef, table),
        "clipped rows": (lambda x: torch.renorm(x, 2, 0, 1.0), table),
        "distances": (lambda x: torch.cdist(x.T, x.T), table),
        "log": (torch.log, SALARIES),
    }
    assert differences(cases, gradients=False, rtol=1e-3) == {}


@pytest.mark.slow
def test_losses_take_indices_and_every_reduction(differences):
    weight, cases = torch.tensor([0.5, 1.0, 2.0]), {}
    for how in ("none", "mean", "sum"):
        cases[how] = (
            lambda x, y, labels, how=how: (
                F.cross_entropy(x, labels, weight, reduction=how, label_smoothing=0.1),
                F.nll_loss(x, labels, ignore_index=0, reduction=how),
                nn.CrossEntropyLoss(reduction=how)(x, LABELS),
                F.huber_loss(x, y, reduction=how),
                F.binary_cross_entropy_with_logits(x, (Y > 0).float(), reduction=how),
            ),
            *(X, Y, LABELS),
        )
    cases["padding"] = F.cross_entropy, X, torch.tensor([-100, 1])
    assert differences(cases) == {}


def test_secret_indices_select_and_write(differences):
    rows, ids = torch.tensor([1, 1, 0]), torch.tensor([900_000_017, 5, 123_456_789])

    def assigned(x, index):
        x = x * 1
        x[index[1:]] = Y
        x[x > 1.75] = 0
        x[..., index[0]] += x[index[2], index[1]]
        return x

    cases = {
        "indexing": (lambda x, i: (x[i], x[:, i], x[i, i - 2], x[i[0]], Y[i]), X, rows),
        "gather": (lambda x, i: (x.gather(1, i[:, None]), torch.take(x, i)), X, LABELS),
        "index_add": (lambda x, i: torch.zeros(2, 2).index_add(0, i, x.T), X, rows),
        "one_hot": (lambda i: F.one_hot(i, 20), torch.tensor([19, 0, 7])),
        "embedding": (lambda table, i: F.embedding(i, table), X, rows),
        "isin": (torch.isin, ids, torch.tensor([123_456_789, 900_000_016])),
        "assignment": (assigned, X, rows),
        "what argmax gave": (lambda x: x[torch.arange(2), torch.argmax(x, 1)], X),
    }
    assert differences(cases) == {}


def test_writes_and_views_act_as_in_torch(differences):
    def through_a_view(x):
        x = x * 1
        x.T[0].mul_(2)
        torch.diagonal(x).fill_(5)
        x.select(0, 1).clamp_min_(1)
        return x

    def augmented(x):
        total = torch.ones(2, 3)
        total += x
        total **= 2
        return total.unsqueeze_(0)

    def into_out(x):
        out = x.new_zeros(3)
        torch.amax(x.detach(), 0, out=out)
        return out

    def a_result_is_its_own(x):
        x = x.detach() * 1
        torch.clone(x).add_(1)
        torch.sum(x[None], 0).add_(1)
        torch.pow(x, 1).add_(1)
        return x

    functions = through_a_view, augmented, into_out, a_result_is_its_own
    assert differences({each.__name__: (each, X) for each in functions}) == {}


def test_a_public_model_runs_on_a_secret_input(differences):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        image, sequence = torch.randn(2, 1, 6, 6), torch.randn(1, 3, 4)
        layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.GELU(), nn.MaxPool2d(2), nn.Flatten()
        models = {
            "convolutional": (nn.Sequential(*layers, nn.Linear(8, 3), nn.LogSoftmax(1)), image),
            "transformer": (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), sequence),
            "recurrent": (nn.LSTM(4, 2, batch_first=True), sequence),
        }
    assert differences({name: (model.eval(), x) for name, (model, x) in models.items()}) == {}


def test_properties_answer_as_torchs_do(parties):
    def properties(x):
        masks = (x > 0).dtype, (x > 0)[0].dtype, (x > 0).sum().dtype, torch.argmax(x).dtype
        return x.ndim, x.dtype, x.T.shape, x.mT.shape, x.is_floating_point(), len(x), *masks

    assert parties.run(lambda: properties(crypten.cryptensor(X)))[0] == properties(X)


def test_cryptens_methods_keep_their_conventions(either_engine):
    def party():
        x = crypten.cryptensor(X)
        results = x.argmax(1), torch.argmax(x, 1), x.max(1)[1], torch.max(x, 1).indices
        return [each.get_plain_text().tolist() for each in (*results, (x > 0) + (x > 1))]

    one_hot = [[0, 0, 1], [1, 0, 0]]
    assert either_engine.run(party)[0] == [one_hot, [2, 0], one_hot, [2, 0], [[1, 0, 2], [2, 1, 0]]]


def test_a_repeated_call_is_traced_once_and_follows_its_public_operands(parties):
    def party():
        traced, trace = [], calls._trace
        x = crypten.cryptensor(torch.arange(7.0))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(calls, "_trace", lambda *args: traced.append(args) or trace(*args))
            taken = [torch.take(x, torch.tensor([place])) for place in (1, 5, 3)]
            assert len(traced) == 1
        masks = torch.arange(7) < 1, torch.arange(7) > 4
        chosen = [torch.masked_select(x, mask) for mask in masks]
        return [each.get_plain_text().tolist() for each in taken + chosen]

    assert parties.run(party)[0] == [[1], [5], [3], [0], [5, 6]]


def test_dropout_draws_a_new_secret_mask_each_time(parties):
    def party():
        x = crypten.cryptensor(torch.ones(400))
        return [F.dropout(x, 0.25).get_plain_text() for _ in range(2)]

    (first, second), (seen_by_the_other, _) = parties.run(party)
    assert torch.equal(first, seen_by_the_other) and not torch.equal(first, second)
    assert ((first == 0) | ((first - 4 / 3).abs() < 1e-3)).all()
    assert 60 < (first == 0).sum() < 140


@pytest.mark.slow
def test_three_parties_get_the_same_answers(differences, warm):
    cases = {
        "ties": (lambda x: (x.sort(stable=True), x.round(), x.amax(0)), torch.round(X / 2)),
        "loss": (F.cross_entropy, X, LABELS),
        "solve": (lambda x, y: torch.linalg.solve(x[:, :2], y), X, Y),
        "indices": (lambda x, i: (x[i - 1], torch.isin(i, i[:1])), X, LABELS),
    }
    for engine in ("crypten", "native"):
        assert differences(cases, on=warm(3, engine=engine, seed=0)) == {}

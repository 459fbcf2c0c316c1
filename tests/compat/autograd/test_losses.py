"""Every loss of crypten.nn against torch's, from a batch of one and in many dimensions."""

import crypten
import pytest
import torch

REDUCTIONS = ["mean", "sum", "none"]


def uniform(shape, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 0.7 + 0.15


def loss(name, reduction="mean"):
    def call(x, y):
        library = torch.nn if torch.is_tensor(x) else crypten.nn
        return getattr(library, name)(reduction=reduction)(x, y)

    return call


def elementwise():
    cases = {}
    for reduction in REDUCTIONS:
        for shape in [(1,), (2, 1, 3)]:
            x, y = uniform(shape, 0), uniform(shape, 1)
            cases["BCELoss", reduction, shape] = loss("BCELoss", reduction), [x, y]
            for name in ("BCEWithLogitsLoss", "L1Loss", "MSELoss"):
                cases[name, reduction, shape] = loss(name, reduction), [x * 8 - 4, y]
            cases["RAPPORLoss", reduction, shape] = (
                lambda x, y, how=reduction: crypten.nn.loss.RAPPORLoss(0.2, how)(x, y),
                [x * 8 - 4, y],
                lambda x, y, how=reduction: loss("BCELoss", how)(0.8 - 0.6 * x.sigmoid(), y),
            )
    cases["a logit of 0"] = loss("BCEWithLogitsLoss", "sum"), [torch.zeros(2), uniform((2,), 0)]
    return cases


def with_indices(call, indices, *, secret):
    def on_scores(x):
        return call(
            x, crypten.cryptensor(indices) if secret and not torch.is_tensor(x) else indices
        )

    return on_scores


def cross_entropies():
    cases = {}
    for reduction in REDUCTIONS:
        call = loss("CrossEntropyLoss", reduction)
        for shape in [(3,), (1, 4), (2, 1), (1, 3, 2), (2, 2, 1, 2)]:
            x, dim = uniform(shape, 0) * 4, min(1, len(shape) - 1)
            probabilities = uniform(shape, 1).softmax(dim)
            cases["soft", reduction, shape] = call, [x, probabilities]
            for secret in (False, True) if shape != (2, 1) else (False,):
                on_scores = with_indices(call, probabilities.argmax(dim), secret=secret)
                cases["indices", secret, reduction, shape] = on_scores, [x]
        for secret in (False, True):
            on_scores = with_indices(call, torch.tensor([1, -100, 0]), secret=secret)
            cases["ignored", secret, reduction] = on_scores, [uniform((3, 2), 0)]
    x, one_hot = uniform((2, 3), 0), torch.eye(3)[:2]
    for shape in [(2, 1, 3), (2, 3, 1, 1)]:
        cases["spare sides", shape] = (
            lambda x, shape=shape: loss("CrossEntropyLoss")(x.view(shape), one_hot),
            [x],
            lambda x: loss("CrossEntropyLoss")(x, one_hot),
        )
    cases["public weights"] = (
        lambda x: x.cross_entropy(one_hot * 2),
        [x],
        lambda x: loss("CrossEntropyLoss")(x, one_hot * 2),
    )
    return cases


@pytest.mark.parametrize("cases", [elementwise, cross_entropies])
@pytest.mark.parametrize(("engine", "tolerance"), [("crypten", 0.04), ("native", 0.001)])
def test_values_and_gradients_are_torchs(differences_from_torch, cases, engine, tolerance, size):
    assert differences_from_torch(cases(), tolerance, size, engine=engine) == {}


def test_public_indices_cost_what_the_fused_method_does(warm):
    def party():
        crypten.cfg.communicator.verbose = True
        x, costs = crypten.cryptensor(uniform((4, 3), 0), requires_grad=True), []
        for step in (
            lambda: x.cross_entropy(crypten.cryptensor(torch.eye(4, 3))),
            lambda: crypten.nn.CrossEntropyLoss()(x, torch.tensor([0, 1, 2, 0])),
        ):
            crypten.reset_communication_stats()
            step().backward()
            stats = crypten.communicator.get().get_communication_stats()
            costs.append((stats["rounds"], stats["bytes"]))
        return costs

    fused, with_indices = warm(2).run(party)[0]
    assert fused == with_indices > (0, 0)


def test_bad_targets_and_reductions_are_named(warm):
    def party():
        x, criterion = crypten.cryptensor(torch.zeros(2, 3)), crypten.nn.CrossEntropyLoss()
        with pytest.raises(IndexError, match="Target 3 is out of bounds for 3 classes"):
            criterion(x, torch.tensor([0, 3]))
        with pytest.raises(ValueError, match=r"indices of shape \[2\].*not \[2, 1\]"):
            criterion(x, torch.tensor([[0], [1]]))
        with pytest.raises(ValueError, match="not 'average'"):
            crypten.nn.MSELoss(reduction="average")

    warm(2).run(party)


def test_a_decrypted_model_can_keep_its_loss():
    scores, labels = torch.tensor([[1.0, 2.0, 3.0, 0.0]]), torch.tensor([0])
    assert crypten.nn.CrossEntropyLoss()(scores, labels).item() == pytest.approx(2.440, abs=1e-3)

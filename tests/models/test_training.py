import copy

import crypten
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mpcpack import ConversionError, convert, pack_model, unpack_model


def test_encrypted_gradients_match_torchs(case, parties2, flatten):
    original = case.model.eval()
    inputs = [x.requires_grad_(x.is_floating_point()) for x in case.inputs(2)]
    model = convert(original, case.inputs(1))
    outputs = flatten(original(*inputs))
    directions = [torch.randn_like(output) for output in outputs]
    sum((y * d).sum() for y, d in zip(outputs, directions, strict=True)).backward()
    parameters = dict(original.named_parameters())
    expected = [x.grad for x in [*inputs, *parameters.values()] if x.requires_grad]

    def gradients():
        model.encrypt()
        for parameter in model.parameters():
            parameter.requires_grad = True
        shared = [crypten.cryptensor(x.float(), requires_grad=x.requires_grad) for x in inputs]
        terms = [(y * d).sum() for y, d in zip(flatten(model(*shared)), directions, strict=True)]
        sum(terms[1:], terms[0]).backward()
        leaves = [*shared, *(model.weights()[name].data for name in parameters)]
        return [leaf.grad.get_plain_text() for leaf in leaves if leaf.requires_grad]

    torch.testing.assert_close(parties2.run(gradients)[0], expected, rtol=0.005, atol=0.005)


def small_cnn():
    return nn.Sequential(
        *(
            nn.Conv2d(1, 3, 3, padding=1),
            nn.BatchNorm2d(3, momentum=0.3),
            nn.Tanh(),
            nn.AvgPool2d(2),
        ),
        *(nn.Flatten(), nn.Linear(12, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2)),
    )


@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_cnn_trains_as_in_torch_and_goes_back_to_it(warm, world_size):
    original, x, y = small_cnn().eval(), torch.randn(8, 1, 4, 4), torch.randn(8, 2)

    def train(model):
        model.encrypt().train()
        optimizer = crypten.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            crypten.nn.MSELoss()(model(crypten.cryptensor(x)), crypten.cryptensor(y)).backward()
            optimizer.step()
        return model.eval()(crypten.cryptensor(x)).get_plain_text(), model.decrypt().to_pytorch()

    parties = warm(world_size, seed=0, transport="shm")
    prediction, trained = parties.run(train, convert(original, x[:1]))[0]

    reference = copy.deepcopy(original).train()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.05, momentum=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(reference(x), y).backward()
        optimizer.step()
    for name, tensor in reference.state_dict().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(trained.state_dict()[name], tensor, rtol=0, atol=0.003)
    assert not trained.training
    torch.testing.assert_close(prediction, reference.eval()(x), rtol=0, atol=0.01)


@pytest.mark.parametrize(
    "drop",
    [lambda m, x: m.layer(x), lambda m, x: F.dropout(x, 0.25, m.training)],
    ids=["layer", "function"],
)
def test_dropout_follows_the_mode_whichever_it_was_converted_in(drop, model_of, encrypted):
    ones = torch.ones(20, 50)
    model = convert(model_of(drop, layer=nn.Dropout(0.25)).eval(), ones[:1])
    assert encrypted(model, ones)[0].eq(1).all()
    (dropped,) = encrypted(model.train(), ones)
    assert dropped.eq(0).float().mean() == pytest.approx(0.25, abs=0.05)
    assert dropped[dropped != 0].tolist() == pytest.approx(
        [4 / 3] * dropped.count_nonzero(), abs=1e-3
    )


def test_channel_dropout_drops_whole_channels(encrypted):
    ones = torch.ones(10, 10, 2, 2)
    (dropped,) = encrypted(convert(nn.Dropout2d(0.5), ones[:1]), ones)
    assert set(dropped.sum((2, 3)).flatten().tolist()) == {0, 8}


def test_frozen_layers_stay_frozen_even_through_packing():
    original = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    original[:2].requires_grad_(False).eval()
    model = unpack_model(pack_model(original, torch.ones(1, 3)))
    model(torch.randn(4, 3)).sum().backward()
    model.update_parameters(0.1)
    trained, before = model.to_pytorch(copy.deepcopy(original)).state_dict(), original.state_dict()
    assert [name for name in before if not before[name].equal(trained[name])] == [
        "2.weight",
        "2.bias",
    ]


def test_a_cumulative_average_is_refused_in_training_not_ignored():
    model = convert(nn.BatchNorm1d(3, momentum=None), torch.ones(1, 3))
    with pytest.raises(ValueError, match="momentum"):
        model(torch.randn(4, 3))


class FrozenNorm(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class FreezingFirst(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(*[nn.BatchNorm1d(3), nn.Linear(3, 3)] * 2),
        lambda: nn.Sequential(FrozenNorm(3), nn.BatchNorm1d(3)),
        lambda: FreezingFirst(nn.BatchNorm1d(3), nn.BatchNorm1d(3)),
    ],
    ids=["called_twice", "frozen_call", "frozen_by_train"],
)
def test_running_statistics_move_as_in_torch(make, parties2):
    original, x = make(), 2 * torch.randn(8, 3) + 1

    def step(model):
        return model.encrypt().train()(crypten.cryptensor(x)).get_plain_text(), model.decrypt()

    output, model = parties2.run(step, unpack_model(pack_model(original, x[:1])))[0]
    torch.testing.assert_close(output, original.train()(x), rtol=0, atol=0.005)
    for name, weight in model.weights().items():
        torch.testing.assert_close(weight.data, original.state_dict()[name], rtol=0, atol=0.005)


def test_an_instance_norms_running_statistics_serve_evaluation_only(either_exporter):
    original, x = nn.InstanceNorm1d(3, track_running_stats=True), torch.randn(4, 3, 5)
    original(x + 2)
    model = convert(original.eval(), x[:2])
    torch.testing.assert_close(model(x), original(x))
    with pytest.raises(ValueError, match="track_running_stats"):
        model.train()(x)


def test_going_back_to_torch_needs_the_right_class():
    model = unpack_model(pack_model(nn.Linear(3, 2), torch.ones(1, 3)))
    with pytest.raises(AttributeError, match="Pass an instance"):
        model.to_pytorch()
    with pytest.raises(ConversionError, match="no tensor 'weight' of shape"):
        model.to_pytorch(nn.Linear(3, 5))

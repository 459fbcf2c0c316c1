"""Gradients stop where they stop in torch."""

import crypten
import onnxruntime
import pytest
import torch
from torch import nn

from mpcpack import convert, pack_model, unpack_model
from mpcpack.utils import pytorch_to_onnx


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def frozen_backbone(m, x):
    with torch.no_grad():
        features = m.a(x).relu()
    return m.b(features)


def straight_through(m, x):
    y = m.a(x)
    return m.b(y + (y.sign() - y).detach())


STOPS = {
    "no_grad": frozen_backbone,
    "straight_through": straight_through,
    "data": lambda m, x: m.b(m.a(x).data) * m.a.bias.data,
    "custom_function": lambda m, x: m.b(Doubling.apply(m.a(x))),
}


@pytest.fixture
def assert_same_gradients(parties2):
    def check(original, model, x):
        def gradients(model, secret):
            model = model.encrypt() if secret else model
            model.zero_grad()
            for parameter in model.parameters():
                parameter.requires_grad = True
            model(crypten.cryptensor(x.float()) if secret else x).square().sum().backward()
            found = {n: w.data.grad for n, w in model.weights().items() if w.data.grad is not None}
            return {n: grad.get_plain_text() if secret else grad for n, grad in found.items()}

        original(x).square().sum().backward()
        expected = {n: p.grad for n, p in original.named_parameters() if p.grad is not None}
        for found in [parties2.run(gradients, model, True)[0], gradients(model, False)]:
            torch.testing.assert_close(found, expected, rtol=0.002, atol=0.002)

    return check


@pytest.mark.parametrize("name", STOPS)
def test_gradients_stop_as_in_torch(name, either_exporter, model_of, assert_same_gradients):
    original = model_of(STOPS[name], a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    x = torch.randn(4, 3)
    assert_same_gradients(original, unpack_model(pack_model(original, x[:2])), x)


@pytest.mark.parametrize("settings", [{"padding_idx": 0}, {"padding_idx": -1, "max_norm": 1.0}])
def test_an_embedding_keeps_its_settings(settings, either_exporter, assert_same_gradients):
    original, ids = nn.Embedding(4, 3, **settings), torch.tensor([[0, 1, 3], [3, 2, 0]])
    nn.init.normal_(original.weight, std=2)
    assert_same_gradients(original, convert(original, torch.ones_like(ids)), ids)


def test_stops_survive_standard_onnx(model_of, assert_same_gradients):
    original = model_of(straight_through, a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    x = torch.randn(4, 3)
    exported = pytorch_to_onnx(original, x)
    (output,) = onnxruntime.InferenceSession(exported).run(None, {"input0": x.numpy()})
    torch.testing.assert_close(torch.tensor(output), original(x))
    assert_same_gradients(original, convert(exported), x)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_callers_own_mode_stops_nothing(context, assert_same_gradients):
    original, x = nn.Linear(3, 2), torch.randn(4, 3)
    with context():
        model = convert(original, x.clone())
    assert_same_gradients(original, model, x)


def test_a_weight_read_through_data_is_no_public_constant(model_of):
    original = model_of(lambda m, x: x * m.gain.data, gain=nn.Parameter(torch.tensor(0.37)))
    assert list(convert(original, torch.ones(2)).weights()) == ["gain"]


def test_writing_through_data_reaches_the_tensor(model_of):
    def masked(m, x, hidden):
        m.fc.weight.data *= m.mask
        scores = m.fc(x)
        scores.data.masked_fill_(hidden, -torch.inf)
        return scores.softmax(-1)

    original = model_of(masked, fc=nn.Linear(3, 3), mask=torch.ones(3, 3).tril())
    x, hidden = torch.randn(3, 3), torch.eye(3).bool()
    model = convert(original, (x, torch.zeros_like(hidden)))
    torch.testing.assert_close(model(x, hidden), original(x, hidden))

"""What a trace does not show is torch's all the same, or is refused with the layer's name."""

import crypten
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mpcpack import ConversionError, convert, pack_model, unpack_model
from mpcpack.utils import pytorch_to_onnx

ONES = torch.ones(20, 50)


@pytest.fixture(
    params=[
        lambda model, x: unpack_model(pack_model(model, x)),
        pytest.param(lambda model, x: convert(pytorch_to_onnx(model, x)), marks=pytest.mark.slow),
    ],
    ids=["packed", "onnx"],
)
def carried(request):
    """Converts a model by way of bytes."""
    return request.param


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Clipping(Reversal):
    @staticmethod
    def forward(ctx, x):
        return x  # without any call of torch's

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-10, 10)


def hooked(_, x):
    x = x * 1
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


@pytest.mark.parametrize(
    "function",
    [lambda _, x: Reversal.apply(x), lambda _, x: Clipping.apply(x), hooked],
    ids=["reversal", "clipping", "hook"],
)
def test_a_backward_of_ones_own_is_refused_where_it_matters(function, model_of, carried):
    original = nn.Sequential(nn.Linear(3, 3), model_of(function), nn.Linear(3, 1))
    x = torch.randn(4, 3)
    model = carried(original, x)
    torch.testing.assert_close(model(x), original(x))
    with pytest.raises(ConversionError, match=r"custom autograd.Function.* in layer 1,"):
        model(x).sum().backward()
    head_only = convert(original[:2].requires_grad_(False) + original[2:], x)
    for each in (head_only, original):
        each(x).sum().backward()
    torch.testing.assert_close(head_only.weights()["2.weight"].grad, original[2].weight.grad)


def test_it_is_refused_on_secrets_too(model_of, parties2):
    def backward(model):
        x = crypten.cryptensor(torch.ones(2), requires_grad=True)
        with pytest.raises(ConversionError, match="custom autograd"):
            model.encrypt()(x).sum().backward()

    parties2.run(backward, convert(model_of(lambda _, x: 3 * Reversal.apply(x)), torch.ones(2)))


def averaging(m, x):
    if m.training:
        m.seen.lerp_(x.detach().mean(), 0.1)
    return x - m.seen


def choosing(m, x):
    both = x + 1, x - 1
    return both[m.training]


@pytest.mark.parametrize(
    "make",
    [
        lambda of: of(lambda m, x: -x if m.training else x),
        lambda of: of(lambda m, x: x if m.training else x.sigmoid()),
        lambda of: of(lambda m, x: x * torch.tensor(0.5 if m.training else 1.0)),
        lambda of: of(averaging, seen=torch.zeros(())),
        lambda of: of(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(3, 3, 2, dropout=0.5)),
        lambda _: nn.AlphaDropout(),
        lambda _: nn.RReLU(),
    ],
    ids=["branch", "skip", "constant", "state", "recurrent", "alpha", "rrelu"],
)
def test_what_only_training_does_is_refused_in_training(make, model_of, carried):
    original, x = nn.Sequential(nn.Linear(3, 3), make(model_of)), torch.randn(2, 4, 3)
    model = carried(original, x)
    with pytest.raises(ConversionError, match="In training mode, layer 1"):
        model(x)
    torch.testing.assert_close(model.eval()(x), original.eval()(x))


def test_a_choice_between_results_is_refused_in_training(model_of):
    with pytest.raises(ConversionError, match="In training mode"):
        convert(model_of(choosing), ONES)(ONES)


def test_such_a_layer_may_stay_in_evaluation_while_the_others_train():
    original = nn.Sequential(nn.Linear(50, 3), nn.RReLU().eval())
    torch.testing.assert_close(convert(original, ONES)(ONES), original(ONES))


def attention(m, x):
    """Passes each element on with a weight of one, which dropout may zero."""
    x = x.reshape(-1, 1, 1, 1)
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.25 if m.training else 0)


@pytest.mark.parametrize(
    ("function", "in_evaluation", "in_training"),
    [
        (lambda m, x: F.dropout(x, 0.25, training=False), 0, 0),
        (lambda m, x: F.dropout(x, 0.25), 0.25, 0.25),
        (lambda m, x: F.dropout(F.dropout(x, 0.5), 0.5, m.training), 0.5, 0.75),
        (lambda m, x: F.dropout(x, 0.25 * m.training), 0, 0.25),
        (attention, 0, 0.25),
    ],
    ids=["never", "always", "both_kinds", "by_rate", "attention"],
)
def test_dropout_is_on_where_torchs_is(
    function, in_evaluation, in_training, model_of, carried, either_exporter
):
    model = carried(model_of(function), ONES)
    for mode, rate in [(False, in_evaluation), (True, in_training)]:
        dropped = model.train(mode)(ONES).eq(0).float().mean()
        assert dropped == (pytest.approx(rate, abs=0.05) if rate else 0)


def test_the_parties_drop_alike_whatever_their_own_generators_hold(parties2):
    def drop(model):
        torch.manual_seed(crypten.communicator.get().get_rank())
        return model.encrypt()(crypten.cryptensor(ONES)).get_plain_text()

    first, second = parties2.run(drop, convert(nn.Dropout(), ONES))
    assert first.equal(second) and set(first.flatten().tolist()) == {0, 2}


@pytest.mark.parametrize(
    "is_large",
    [lambda x: len(x) > 8, lambda x: x.numel() >= 27, lambda x: x.size(0) % 9 == 0],
    ids=["len", "numel", "modulo"],
)
def test_the_other_side_of_a_branch_on_a_size_is_refused(is_large, model_of, carried):
    original = nn.Sequential(nn.Linear(3, 3), model_of(lambda _, x: -x if is_large(x) else x))
    model, x = carried(original, torch.ones(2, 3)), torch.randn(9, 3)
    torch.testing.assert_close(model(x[:8]), original(x[:8]))
    with pytest.raises(ValueError, match="layer 1 may take another path"):
        model(x)


def test_a_size_that_went_to_python_must_stay(model_of):
    model = convert(model_of(lambda _, x: x * min(8 / int(x.size(0)), 1)), torch.ones(2))
    with pytest.raises(ValueError, match="another path"):
        model(torch.ones(9))


def test_a_short_cut_that_computes_the_same_is_no_limit(model_of):
    original = model_of(lambda _, x: x if len(x) == 1 else x.mean(0, keepdim=True))
    assert convert(original, ONES)(ONES[:1]).equal(ONES[:1])


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 2])
def test_the_other_exporter_pins_an_axis_with_a_branch(batch, model_of, without_torchscript):
    model = convert(model_of(lambda _, x: -x if len(x) > 8 else x + 1), torch.ones(batch, 3))
    with pytest.raises(ValueError, match="axis 0 is baked"):
        model(torch.ones(9, 3))

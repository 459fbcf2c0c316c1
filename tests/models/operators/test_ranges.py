"""Converted functions over their whole ranges."""

import crypten
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mpcpack import convert

GRID = 2.0**-16


def on_grid(x):
    return (x.double() / GRID).round() * GRID


FAR = torch.logspace(1, 9, 30)
EVERYWHERE = on_grid(torch.cat([torch.linspace(-12, 12, 481), FAR, -FAR]))
POSITIVE = on_grid(torch.logspace(-4.8, 9, 200))


@pytest.fixture
def error_of(model_of, encrypted):
    """The largest error of an encrypted function, relative where the true value is over one."""

    def measure(function, x, model=None):
        model = model or convert(model_of(lambda _, x: function(x)), x.float())
        (output,), expected = encrypted(model, x), function(x)
        return ((output - expected).abs() / expected.abs().clamp(min=1)).max()

    return measure


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.sigmoid, EVERYWHERE),
        (torch.tanh, EVERYWHERE),
        (torch.erf, EVERYWHERE),
        (F.gelu, EVERYWHERE),
        (lambda x: F.gelu(x, approximate="tanh"), EVERYWHERE),
        (F.softplus, EVERYWHERE),
        (torch.exp, torch.cat([-FAR.double(), on_grid(torch.linspace(-20, 12, 300))])),
        (torch.log, POSITIVE),
        (torch.sqrt, POSITIVE),
        (torch.reciprocal, torch.cat([POSITIVE[POSITIVE > 0.01], -POSITIVE[POSITIVE > 0.01]])),
        (torch.cos, on_grid(torch.linspace(-20, 20, 300))),
        (torch.sin, on_grid(torch.linspace(-20, 20, 300))),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_functions_hold_over_their_whole_range(error_of, function, x):
    assert error_of(function, x) < 0.001


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
@pytest.mark.parametrize("width", [1, 3, 100, 3000])
def test_softmax_holds_for_any_spread_and_width(error_of, function, width):
    x = on_grid(torch.randn(4, width) * torch.tensor([[0.01], [3], [100], [1e6]]))
    assert error_of(lambda x: function(x, -1), x) < 0.002


SPREADS = torch.tensor([0, 0.003, 0.03, 1, 30, 1e3, 1e4])[:, None]


@pytest.mark.parametrize("width", [8, 768])
def test_layer_norm_holds_from_tiny_to_huge_deviations(error_of, width):
    x = on_grid(torch.randn(len(SPREADS), width) * SPREADS + 5)
    assert error_of(lambda x: F.layer_norm(x, [width]), x) < 0.01


def layer_norm_from_var(x):
    variance = x.var(-1, keepdim=True, unbiased=False)
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(variance + 1e-5)


@pytest.mark.parametrize(
    "function",
    [
        layer_norm_from_var,
        lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6),
        F.normalize,
        lambda x: F.cosine_similarity(x, x + x.flip(1)),
    ],
    ids=["from_var", "from_std", "normalize", "cosine"],
)
def test_norms_hold_for_small_and_large_rows(error_of, either_exporter, function):
    assert error_of(function, on_grid(torch.randn(len(SPREADS), 32) * SPREADS)) < 0.01


def gpt2_gelu(x):
    return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * torch.pow(x, 3.0))))


@pytest.mark.parametrize(
    "function",
    [
        gpt2_gelu,
        F.gelu,
        lambda x: F.layer_norm(x, [32]),
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        layer_norm_from_var,
    ],
    ids=["gpt2_gelu", "gelu", "layer_norm", "rms_norm", "from_var"],
)
def test_functions_exported_in_pieces_keep_their_range(error_of, model_of, export, function):
    x = on_grid(torch.randn(len(SPREADS), 32) * SPREADS)
    model = convert(export(model_of(lambda _, x: function(x)), (x.float(),), opset_version=13))
    assert error_of(function, x, model) < 0.01


def test_batch_norm_holds_for_variances_below_the_resolution(parties2):
    norm = nn.BatchNorm1d(4).eval()
    norm.running_var = torch.tensor([1e-9, 6e-6, 1, 1e5])
    x = on_grid(torch.randn(5, 4) * (norm.running_var + norm.eps).sqrt()).float()

    def run_before_and_after_opening(model):
        return model.encrypt()(crypten.cryptensor(x)).get_plain_text(), model.decrypt()(x)

    for output in parties2.run(run_before_and_after_opening, convert(norm, x))[0]:
        torch.testing.assert_close(output, norm(x), rtol=0, atol=0.005)


@pytest.mark.parametrize("low", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
@pytest.mark.parametrize("style", ["fill", "add", "buffer"])
def test_attention_masks_do_not_overflow(model_of, encrypted, low, style):
    def attend(model, scores, keep):
        if style == "buffer":
            scores = scores + model.causal
        elif style == "add":
            scores = scores + (1 - keep) * max(low, torch.finfo(torch.float32).min)
        else:
            scores = scores.masked_fill(keep == 0, low)
        return (scores * 0.3).softmax(-1)

    model = model_of(attend)
    model.register_buffer("causal", torch.full((6, 6), low).triu(1))
    scores, keep = 5 * torch.randn(6, 6), torch.ones(6, 6).tril()
    (weights,) = encrypted(convert(model, (scores, keep)), scores, keep)
    torch.testing.assert_close(weights, model(scores, keep), rtol=0, atol=0.001)
    assert not weights[keep == 0].any()


@pytest.mark.parametrize(
    "reduce", [lambda z: z.logsumexp(-1), lambda z: (z - z.amax(-1, keepdim=True)).exp()]
)
def test_masks_do_not_overflow_before_other_exponentials(error_of, reduce):
    def masked(x):
        return reduce(x.masked_fill(x < x[:, :1], -torch.inf) / 0.3)

    assert error_of(masked, on_grid(torch.randn(8, 8))) < 0.002


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * b // 3,
        lambda a, b: a % b,
        lambda a, b: a * b >= 6,
        lambda a, b: a.float() * b.float() == 0,
        lambda a, b: (a / 2).round(),
    ],
    ids=["quotient", "remainder", "order", "equality", "round"],
)
def test_integer_results_are_exact_among_three_parties(function, model_of, encrypted):
    a, b = torch.cartesian_prod(torch.arange(-9, 10), torch.tensor([-3, 1, 2, 6])).T
    (output,) = encrypted(convert(model_of(lambda _, *x: function(*x)), (a, b)), a, b, world_size=3)
    assert output.tolist() == function(a, b).float().tolist()


def test_the_mean_of_many_comparisons_is_accurate(error_of):
    assert error_of(lambda x: (x > 0).float().mean(), torch.randn(3000)) < 0.001


@pytest.mark.parametrize("bits", [12, 20])
def test_other_precisions_work(case_named, warm, bits):
    case = case_named("encoder_layer")
    (x,) = case.inputs(2)
    parties = warm(2, seed=0, transport="shm", config={"encoder.precision_bits": bits})
    model = convert(case.model.eval(), x)
    output = parties.run(lambda: model.encrypt()(crypten.cryptensor(x)).get_plain_text())[0]
    torch.testing.assert_close(output, case.expected([x])[0], rtol=0, atol=100 * 2.0**-bits)

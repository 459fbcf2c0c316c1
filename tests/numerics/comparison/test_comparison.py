import math
from functools import partial

import crypten
import crypten.communicator as comm
import pytest
import torch
from crypten.config import cfg
from crypten.mpc import MPCTensor

import mpcpack
from mpcpack.numerics.comparison.floats import FloatTensor
from mpcpack.numerics.comparison.program import prepare
from mpcpack.numerics.settings import active_settings

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.eye(6)[:4]


@pytest.fixture
def compare(warm):
    return partial(mpcpack.compare, parties=warm())


def test_gives_three_results_and_prints_them(capsys):
    result = mpcpack.compare(lambda x, y: (x * y).sigmoid(), X, X + 1, world_size=3, timeout=60)
    assert isinstance(result, mpcpack.Comparison)
    assert type(result.plain) is torch.Tensor
    assert result.plain.equal((X * (X + 1)).sigmoid())
    assert result.max_error == pytest.approx((result.encrypted - result.plain).abs().max().item())
    assert 0 < result.max_error < 0.01
    assert (result.simulated - result.encrypted).abs().max() < 0.01
    assert result.findings == []
    printed = capsys.readouterr().out
    assert printed == f"{result}\n"
    assert all(word in printed for word in ["plain", "simulated", "encrypted", "headroom"])


def test_the_callers_config_holds_on_the_parties_too():
    with cfg.temp_override({"encoder.precision_bits": 4}):
        result = mpcpack.compare(lambda x: x + 0, torch.tensor(1 / 3))
    assert result.simulated == result.encrypted == 5 / 16


def test_warm_parties_lend_their_config(warm):
    parties = warm(config={"encoder.precision_bits": 4})
    result = mpcpack.compare(lambda x: x + 0, torch.tensor(1 / 3), parties=parties)
    assert result.simulated == result.encrypted == 5 / 16
    with pytest.raises(TypeError, match="give seed to Parties"):
        mpcpack.compare(abs, X, parties=parties, seed=1)


def test_ranges_give_each_operations_values_and_headroom(compare):
    def fn(x):
        product = x * x
        return (product / 1024).relu().sigmoid()

    ranges = {each.operation: each for each in compare(fn, torch.tensor([-64.0, 256.0])).ranges}
    assert list(ranges) == ["encrypt", "mul", "div", "relu", "sigmoid"]
    product, sigmoid = ranges["mul"], ranges["sigmoid"]
    assert (product.low, product.high, product.headroom) == (2**12, 2**16, 46 - 16)
    assert product.site.source == "product = x * x"
    assert (ranges["relu"].low, ranges["relu"].high) == (4, 64)
    assert (sigmoid.low, sigmoid.high) == (4, 64)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: crypten.cat([x, x * 2], dim=1), torch.cat([X, X * 2], dim=1)),
        (lambda x: x + crypten.cryptensor(X, src=1), X * 2),
        (lambda x: (x * 2).get_plain_text(dst=1), X * 2),
        (lambda x: x.sum().get_plain_text().item(), X.sum().item()),
        (lambda x: crypten.where(x > 0, x, 1 - (x < -1)), X.where(X > 0, (X >= -1).float())),
        (lambda x: x.argmax(1), torch.eye(6)[X.argmax(1)]),
        (lambda x: x.min(0, one_hot=False)[1], X.argmin(0)),
        (lambda x: (x * x + 1).inv_sqrt(), (X * X + 1).rsqrt()),
        (lambda x: x.polynomial([1.0, 2.0]), X + 2 * X**2),
        (lambda x: x.view(1, 1, 4, 6).max_pool2d(2), torch.max_pool2d(X.view(1, 1, 4, 6), 2)),
        (lambda x: x.cross_entropy(x.new(LABELS)), torch.nn.functional.cross_entropy(X, LABELS)),
        (
            lambda x: x.argmax(1, one_hot=False) if crypten.is_encrypted_tensor(x) else x.argmax(1),
            X.argmax(1),
        ),
    ],
)
def test_functions_written_for_crypten_run_in_floats_too(compare, fn, expected):
    result = compare(fn, X)
    torch.testing.assert_close(result.plain, expected)
    assert result.max_error < 0.05
    assert result.findings == []


def test_every_run_draws_the_same_random_numbers_and_the_caller_draws_none(compare):
    before = torch.get_rng_state()
    assert compare(lambda x: crypten.nn.Linear(6, 2).encrypt()(x), X).max_error < 1e-3
    assert torch.get_rng_state().equal(before)


def test_a_function_that_changes_its_input_changes_a_copy(compare):
    x = X.clone()
    assert compare(lambda x: x.add_(1), x).plain.equal(X + 1)
    assert x.equal(X)


def test_a_training_step_is_compared_by_the_model_that_it_returns(compare):
    def step(model, x, labels):
        optimizer = crypten.optim.SGD(model.parameters(), lr=0.5)
        crypten.nn.MSELoss()(model(x), labels).backward()
        optimizer.step()
        return model

    model = crypten.nn.Linear(6, 6)
    result = compare(step, model, X, LABELS)
    gradient = 2 * (X @ model.weight.T + model.bias - LABELS).sum(0) / LABELS.numel()
    torch.testing.assert_close(result.plain["bias"], model.bias - 0.5 * gradient)
    assert result.max_error < 1e-3


def native_network():
    nn = crypten.nn
    layers = [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Dropout(), nn.Linear(4, 3), nn.LogSoftmax(1))


def torch_network():
    nn = torch.nn
    attention = nn.TransformerEncoderLayer(6, 2, 8, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), attention, nn.Tanh(), nn.Linear(6, 3), nn.Softmax(-1))


@pytest.mark.parametrize("kind", ["native", "torch", "converted"])
def test_models_in_range_match_and_get_no_finding(compare, kind):
    x = X.view(1, 1, 4, 6) * 3
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = native_network() if kind == "native" else torch_network()
    result = compare(mpcpack.convert(model, x) if kind == "converted" else model, x)
    if kind != "native":
        torch.testing.assert_close(result.plain, model.eval()(x), atol=1e-5, rtol=1e-4)
    assert result.max_error < 0.05
    assert result.findings == []


def test_gradients_come_from_torchs_autograd(compare):
    result = compare(lambda x: (x * x).sum(), X, gradients=True)
    gradient = result.gradients["input[0]"]
    assert gradient.plain.equal(2 * X)
    torch.testing.assert_close(gradient.encrypted, 2 * X, atol=1e-3, rtol=0)


def test_a_large_error_without_a_finding_is_pointed_out(compare):
    result = compare(lambda x: x.sign() * 100, torch.tensor([0.0]))
    assert result.findings == []
    assert "far apart all the same" in str(result)


def test_results_of_different_shapes_are_not_broadcast(compare):
    result = compare(lambda x: x[:1] if torch.is_tensor(x) else x, torch.ones(3))
    assert result.max_error == math.inf
    assert "shape (1,) in plaintext, but (3,) in CrypTen" in str(result)


@pytest.mark.parametrize("fn", [lambda x: x.matmul(X.T), torch.nn.Linear(6, 2)])
def test_doubles_meet_single_precision_weights(compare, fn):
    assert compare(fn, X.double().numpy()).max_error < 1e-3


def test_a_function_that_cannot_run_in_floats_says_so(compare):
    with pytest.raises(mpcpack.MpcpackError, match="branch for plaintext"):
        compare(lambda x: x.share, X)


def test_whole_numbers_keep_their_digits_in_the_plain_run(compare):
    ids = torch.tensor([20000001, 40123456789])
    result = compare(lambda x: (x + 1, x.mean(), (x > 0) + (x > 0), ~(x > 0) | (x < 0)), ids)
    assert result.plain[0].equal(ids + 1) and result.encrypted[0].equal(ids + 1)
    assert result.plain[2].tolist() == [2, 2]


def doubled_shares(x):
    return MPCTensor.from_shares(x.share * 2, precision=16)


def resharing(x):
    """Each party gives a random part of its share to the other."""
    part = torch.randint(2**62, x.shape) * (comm.get().get_rank() + 1)
    parts = comm.get().all_gather(part)
    return doubled_shares(MPCTensor.from_shares(x.share + 2 * part - sum(parts), precision=16))


@pytest.mark.parametrize("fn", [doubled_shares, resharing])
def test_a_reference_stands_in_for_code_that_works_on_shares(compare, fn):
    result = compare(fn, X, reference=lambda x: x * 2)
    assert result.plain.equal(X * 2)
    assert result.max_error < 1e-4
    assert (result.simulated is None) == (fn is resharing) == ("not simulated" in str(result))
    assert result.findings == []
    assert compare(fn, X, reference=torch.square).max_error > 1


def test_empty_results_and_programs_without_inputs_are_fine(compare):
    assert compare(lambda x: x * 2, torch.empty(0, 3)).max_error == 0
    assert compare(lambda: "text").encrypted == "text"


@pytest.mark.parametrize("shape", [(4,), (1, 4), (1, 4, 1), (2, 4, 3)])
def test_the_plain_cross_entropy_is_torchs(compare, shape):
    scores = torch.linspace(0, 3, math.prod(shape)).view(shape)
    target = scores.flip(0).softmax(min(1, len(shape) - 1))

    def losses(x, y):
        return x.cross_entropy(y), crypten.nn.CrossEntropyLoss().encrypt()(x, y)

    expected = torch.nn.functional.cross_entropy(scores, target)
    torch.testing.assert_close(compare(losses, scores, target).plain, (expected, expected))


def test_the_plain_run_shares_no_formula_with_cryptens_losses_and_layers(compare, monkeypatch):
    def fn(x, y):
        nn, image = crypten.nn, x.view(1, 1, 4, 6)
        losses = nn.CrossEntropyLoss(), nn.BCEWithLogitsLoss(), nn.loss.RAPPORLoss(0.2)
        pools = nn.AdaptiveAvgPool2d((None, 4)), nn.AdaptiveMaxPool2d(3), nn.BatchNorm2d(1)
        return [loss(x, y) for loss in losses], [pool.encrypt()(image) for pool in pools]

    def broken(*args, **kwargs):
        raise AssertionError("a formula of CrypTen's ran")

    result = compare(fn, X, LABELS, gradients=True)
    assert result.max_error < 0.1
    for function in crypten.gradients.FUNCTION_REGISTRY.values():
        monkeypatch.setattr(function, "forward", broken)
    monkeypatch.setattr(crypten.nn.module, "_adaptive_pool2d_helper", broken)
    plain = prepare(fn, (X, LABELS)).run_plain(active_settings(), 2, FloatTensor)
    torch.testing.assert_close(plain.output, result.plain)

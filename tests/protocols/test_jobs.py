"""The native engine on real parties: its budgets, its weights and its dealer."""

import gc

import crypten
import numpy as np
import pytest
import torch

import mpcpack
from mpcpack.secret.curves import gelu
from mpcpack.wire.steps import current_steps

C = crypten.cryptensor

# name: (function, shape, most rounds, most bytes for each element)
BUDGETS = {
    "relu": (lambda x: x.relu(), (256,), 4, 28),
    "product": (lambda x: x * (x + 1), (256,), 1, 32),
    "exp": (lambda x: x.exp(), (1024,), 20, 500),
    "log": (lambda x: x.log(), (1024,), 22, 500),
    "reciprocal": (lambda x: x.reciprocal(), (1024,), 26, 500),
    "inv_sqrt": (lambda x: x.inv_sqrt(), (1024,), 22, 430),
    "gelu": (gelu, (1024,), 16, 300),
    "softmax": (lambda x: x.softmax(-1), (128, 128), 60, 250),
    "argmax": (lambda x: x.argmax(), (4096,), 60, 150),
}


@pytest.fixture
def with_dealer(warm):
    return warm(2, engine="native", provider="TTP", checks=True)


def spent(function, *operands):
    ledger = current_steps("a test").ledger
    before = ledger.rounds, ledger.sent + ledger.received
    result = function(*operands)
    return result, ledger.rounds - before[0], ledger.sent + ledger.received - before[1]


@pytest.mark.parametrize("name", BUDGETS)
def test_an_operation_keeps_its_budget(with_dealer, name):
    function, shape, rounds, size = BUDGETS[name]
    with_dealer.run(lambda: function(C(torch.rand(shape))) is None)
    cost, count = with_dealer.cost, torch.Size(shape).numel()
    assert cost.rounds <= rounds
    assert cost.bytes <= size * count
    assert cost.dealer_requests == 1
    assert cost.dealer_bytes <= (64 if name == "relu" else 2 * size) * count
    latency = cost.estimate(mpcpack.Network(latency=1))
    assert cost.rounds <= latency <= cost.rounds + 1


def ordinary_numbers():
    ages = C([23.0, 35, 41, 58, 64])
    results = [
        C(150.0) / C(300.0),
        C(666.0).reciprocal(),
        C(-3.0).erf(),
        C(200.0).sqrt(),
        C([30.0, 40]).norm(),
        ((ages - ages.mean()) / ages.var().sqrt())[0],
        C(120000.0) * 1e-4,
        C(120000.0) / 123456.7,
        C([31000.0, 45000, 52000, 78000, 120000]).var(),
        C(torch.zeros(1000)).softmax(0).sum(),
        (C(torch.full((1000,), 1000.0)) * C(100.0)).min(),
        (C([1.0, 2]) == C([1.0, 2.0001])).sum(),
        C(torch.ones(1, 1, 5)).conv1d(C(torch.ones(1, 1, 3)), stride=np.int64(2)).sum(),
        C([5.0]).to(crypten.mpc.binary).to(crypten.mpc.arithmetic)[0],
    ]
    return [result.get_plain_text().item() for result in results]


@pytest.mark.parametrize(
    ("world_size", "options"),
    [
        (1, {"provider": "TTP"}),
        (2, {"provider": "TTP", "checks": True}),
        (3, {"transport": "shm"}),
        pytest.param(16, {"provider": "TTP"}, marks=pytest.mark.slow),
    ],
)
def test_ordinary_numbers_come_out_right(warm, world_size, options):
    wanted = [0.5, 1 / 666, -0.99998, 14.1421, 50, -1.26311, 12, 0.972, 1.2297e9, 1, 1e5, 1, 6, 5]
    for got in warm(world_size, engine="native", **options).run(ordinary_numbers):
        assert got == pytest.approx(wanted, rel=1e-3, abs=2e-5)


def through_numpy(layer):
    if mpcpack.current_party().rank == 1:
        layer.weight.share.numpy()[3, 4] += 65536


def replaced_on_one_rank(layer):
    if mpcpack.current_party().rank == 0:
        layer.weight.share = layer.weight.share.T.contiguous().T


def trained(layer):
    layer(C(torch.ones(1, 64))).sum().backward()
    layer.update_parameters(0.5)


@pytest.mark.parametrize("change", [through_numpy, replaced_on_one_rank, trained])
def test_weights_are_opened_again_only_after_a_change(with_dealer, change):
    def job():
        layer, x, sizes = crypten.nn.Linear(64, 32).encrypt(), torch.ones(1, 64), []
        for call in range(3):
            if call == 2:
                change(layer)
                gc.collect()
            result, _, size = spent(layer, C(x))
            wanted = x @ layer.weight.get_plain_text().T + layer.bias.get_plain_text()
            assert torch.allclose(result.get_plain_text(), wanted, atol=1e-4)
            sizes.append(size)
        return sizes

    first, second, third = with_dealer.run(job)[0]
    assert second < 2000
    assert min(first, third) > 16 * 64 * 32


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_precise_model_keeps_its_weights_open_and_its_whole_range(warm, world_size):
    def job():
        with crypten.cfg.temp_override({"encoder.precision_bits": 32}):
            layers = (
                crypten.nn.Conv2d(8, 32, 3, stride=2),
                crypten.nn.Flatten(),
                crypten.nn.Linear(32, 9),
            )
            model, x = (
                crypten.nn.Sequential(*layers).encrypt(),
                torch.full((2, 8, 3, 3), 1e6).double(),
            )
            (_, _, first), (result, _, second) = (spent(model, C(x)) for _ in range(2))
            a, b, c, d = (each.get_plain_text().double() for each in model.parameters())
            wanted = torch.conv2d(x, a, b, stride=2).flatten(1) @ c.T + d
            assert torch.allclose(result.get_plain_text().double(), wanted, atol=0.5)
            return (first - second) / (world_size - 1) / (a.numel() + c.numel())

    assert warm(world_size).run(job)[0] == 24


def test_a_backward_pass_does_not_open_a_frozen_weight_again(with_dealer):
    def job():
        layer, sizes = crypten.nn.Linear(128, 128).encrypt(), []
        layer.weight.requires_grad = False
        for _ in range(2):
            x = C(torch.ones(1, 128), requires_grad=True)
            sizes.append(spent((layer(x).sum() * 1e6).backward)[2])
            wanted = layer.weight.get_plain_text().sum(0) * 1e6
            assert torch.allclose(x.grad.get_plain_text()[0], wanted, atol=1)
        return sizes

    first, second = with_dealer.run(job)[0]
    assert first > 20 * 128 * 128 > 20 * second


def test_a_converted_model_keeps_its_weights_open(with_dealer):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(8, 32, 3), torch.nn.Flatten(), torch.nn.Linear(32, 100)
    plain, x = torch.nn.Sequential(*layers), torch.randn(1, 8, 3, 3)

    def job(model):
        model.encrypt()
        (_, _, first), (result, _, second) = (spent(model, C(x)) for _ in range(2))
        return first - second, result.get_plain_text()

    saved, result = with_dealer.run(job, mpcpack.convert(plain, x))[0]
    assert saved == 16 * (layers[0].weight.numel() + layers[2].weight.numel())
    assert torch.allclose(result, plain(x), atol=1e-3)


def test_warm_ranks_change_engines_between_jobs():
    def job():
        return spent(lambda x: x.relu(), C([1.0]))[1]

    with mpcpack.Parties(2) as parties:
        pool, options = parties._pool, mpcpack.runtime.options.parse_options
        engines = "native", "crypten", "native"
        rounds = [pool.run(job, (), {}, options(2, {"engine": e})).results[0] for e in engines]
    assert rounds == [4, 9, 4]


def test_the_dealer_serves_cryptens_protocols_too(warm):
    def job():
        x = C([[1.5, -2.0]])
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x.matmul(x)
        results = x.matmul(x.t()), x.square()[0, 1], x[0].dot(x[0]), x.relu().sum(), x.div(3)[0, 0]
        return [result.get_plain_text().item() for result in results]

    got = warm(3, engine="crypten", provider="TTP").run(job)[0]
    assert got == pytest.approx([6.25, 4, 6.25, 1.5, 0.5], abs=1e-3)


def test_manual_seed_repeats_the_masks(warm):
    def job():
        crypten.cfg.debug.debug_mode = True
        shares = []
        for seed in (1, 1, 2):
            crypten.manual_seed(seed, seed + 10 * mpcpack.current_party().rank, seed)
            shares.append(C([1.0, -2.0]).relu().share.tolist())
        return shares

    first, again, other = warm(3, engine="native", transport="shm").run(job)[1]
    assert first == again != other


def test_a_mistake_is_named_and_the_parties_go_on(with_dealer):
    def job():
        x = C(torch.ones(2, 3))
        with pytest.raises(RuntimeError, match="must match"):
            x * C(torch.ones(4))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x @ x
        with pytest.raises(ZeroDivisionError):
            x / torch.tensor([1.0, 0.0, 2.0])
        with pytest.raises(Exception, match="NaN"):
            x * float("nan")
        assert (x[:0] * x[:0]).relu().exp().shape == (0, 3)
        assert not (x[:, :0] @ x.t()[:0] + (x[:0] * 0.3).sum()).get_plain_text().any()
        assert (x[:0] @ x.t()).shape == (x[:0] @ torch.rand(3, 2)).shape == (0, 2)
        assert (1 / x[:0]).softmax(1).var(1).shape == (0,)
        return (x * x).sum().get_plain_text().item()

    assert with_dealer.run(job) == [6, 6]


def test_an_input_may_need_a_gradient_on_its_owner_alone(with_dealer):
    values = torch.tensor([[[[1e9, -2.0], [3.0, 0.0]]]], dtype=torch.float64)

    def job():
        x = C(values.clone().requires_grad_(mpcpack.current_party().rank == 0))
        results = (x * 0.1).relu().max(), (x / 0.7).max_pool2d(2), x.abs().min()
        results += ((x @ C(torch.eye(2))).min(),)
        return [result.reveal().item() / 2**16 for result in results]

    assert with_dealer.run(job)[0] == pytest.approx([1e8, 1e9 / 0.7, 0, -2], rel=0, abs=2e-5)


def test_step_checks_see_through_a_fused_protocol(with_dealer):
    def job():
        x = [C([1.0]), C([2.0])][mpcpack.current_party().rank]
        return x.exp().get_plain_text()

    with pytest.raises(mpcpack.DesyncError):
        with_dealer.run(job)


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3])
def test_a_hundred_million_products_have_no_failure(world_size):
    def job():
        x, y = (C(torch.full((10**6,), value)) for value in (1000.0, 100.0))
        return sum(int(((x * y).get_plain_text() != 1e5).sum()) for _ in range(100))

    assert mpcpack.launch(job, world_size=world_size, engine="native", timeout=900)[0] == 0

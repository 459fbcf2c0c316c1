import random
import subprocess
import sys
from functools import partial

import crypten
import crypten.communicator as comm
import numpy
import pytest
import torch
from crypten.config import cfg
from crypten.mpc import MPCTensor

import mpcpack
from mpcpack import simulate

STEP = 2**-16
X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


def really(parties, fn, *inputs):
    return parties.run(lambda: fn(*map(crypten.cryptensor, inputs)).get_plain_text())[0]


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize(
    ("fn", "steps"),
    [
        pytest.param(lambda x: x.relu() + (x > 0.5) - x.abs(), 0, id="comparisons"),
        pytest.param(lambda x: (x == x[0]) + 2 * (x != x[1]), 0, id="equality"),
        pytest.param(lambda x: x.argmax(1) + x.min(0)[0], 0, id="extremes"),
        pytest.param(lambda x: x.to(crypten.mpc.binary).to(crypten.mpc.arithmetic), 0, id="bits"),
        pytest.param(lambda x: x.matmul(x.t()) * 0.3, 8, id="matmul"),
        pytest.param(lambda x: x.view(1, 1, 4, 6).conv2d(x[:2].view(1, 1, 2, 6)), 5, id="conv"),
        pytest.param(lambda x: x.sigmoid(), 600, id="sigmoid"),
        pytest.param(lambda x: x.softmax(1), 800, id="softmax"),
    ],
)
def test_agrees_with_real_parties_up_to_truncation_noise(warm, world_size, fn, steps):
    simulated = simulate(fn, X, world_size=world_size)
    assert (simulated - really(warm(world_size), fn, X)).abs().max() <= steps * STEP


def test_keeps_the_errors_of_cryptens_approximations_and_products():
    cryptens = partial(simulate, engine="crypten", world_size=3)
    assert cryptens(lambda x: x.exp(), torch.tensor(10.0)) == pytest.approx(
        (1 + 10 / 256) ** 256, rel=0.01
    )
    assert cryptens(lambda x: x * x, torch.tensor(1e5)) == pytest.approx(10**10 % 2**32)
    assert cryptens(lambda x: x.relu() + (x == 2), torch.tensor([-1.0, 2])).tolist() == [0, 3]


def test_repeats_for_one_seed_and_varies_between_seeds():
    first, again, other = (simulate(lambda x: x.exp(), X, seed=seed) for seed in (1, 1, 2))
    assert first.equal(again)
    assert not first.equal(other)


def test_follows_the_active_config_and_the_option():
    third = torch.tensor(1 / 3)
    assert simulate(lambda x: x, third, config={"encoder.precision_bits": 4}) == 5 / 16
    with cfg.temp_override({"encoder.precision_bits": 2}):
        assert simulate(lambda x: x, third) == 1 / 4


def test_needs_no_dealer_under_the_third_party_provider():
    with cfg.temp_override({"mpc.provider": "TTP"}):
        assert simulate(lambda x: x.argmax(), torch.tensor([1.0, 2.0])).tolist() == [0, 1]


def test_encrypts_tensors_and_arrays_at_any_depth_and_passes_the_rest():
    def fn(pair, named, factor):
        assert all(map(crypten.is_encrypted_tensor, [*pair, named["flag"]]))
        return {"sum": (pair[0] + pair[1]) * factor, "rest": [named["flag"], named["text"]]}

    pair = (numpy.array([1.5]), torch.tensor([2**30 + 1]))
    result = simulate(lambda pair: pair[1] - 2**30, pair)
    assert result.tolist() == [1]
    result = simulate(
        fn, (pair[0], torch.tensor([2])), {"flag": torch.tensor(True), "text": "a"}, 2
    )
    assert result == {"sum": 7, "rest": [1, "a"]}


def test_any_party_can_provide_and_receive_a_value():
    def fn(x):
        crypten.init()
        theirs = crypten.cryptensor(torch.tensor([2.0]), src=2)
        return (x * theirs).get_plain_text(dst=1), comm.get().get_world_size()

    value, world_size = simulate(fn, torch.tensor([3.0]), world_size=3)
    assert (value.item(), world_size) == (pytest.approx(6, abs=1e-3), 3)


def test_a_debugger_sees_the_users_frame_and_its_values():
    shown = []

    def fn(x):
        doubled = x * 2
        return doubled + 1

    def trace(frame, event, _):
        if frame.f_code is fn.__code__ and event == "return":
            shown.append(repr(frame.f_locals["doubled"]))
        return trace if frame.f_code is fn.__code__ else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        simulate(fn, torch.tensor([1.25]))
    finally:
        sys.settrace(before)
    assert shown == ["MPCTensor(simulated, tensor([2.5000]))"]


def test_runs_torch_converted_and_crypten_models_without_changing_them():
    module = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())
    converted = mpcpack.convert(module, X)
    native = crypten.nn.Linear(6, 3)
    results = [simulate(model, X) for model in (module, converted, native)]
    assert module.training and native.training
    assert not converted.encrypted and not native.encrypted
    assert module[1].running_mean.eq(0).all()
    expected = [module.eval()(X), module(X), X @ native.weight.T + native.bias]
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result, wanted, atol=5e-3, rtol=5e-3)


def test_trains_a_copy_of_a_model_that_the_function_refers_to():
    model = crypten.nn.Linear(6, 1)
    bias = model.bias.detach().clone()

    def step(x):
        model.encrypt()(x).sum().backward()
        model.update_parameters(0.25)
        return model.bias

    assert simulate(step, X) == pytest.approx(bias - 0.25 * len(X), abs=1e-3)
    assert not model.encrypted
    assert model.bias.equal(bias)


def test_a_model_that_the_function_digs_out_and_encrypts_is_put_back():
    models = [crypten.nn.Linear(6, 1)]
    weight = models[0].weight
    simulate(lambda x: models[0].encrypt()(x), X)
    assert not models[0].encrypted
    assert models[0].weight is weight


def state():
    generators = {
        name: [generator.get_state().tolist() for generator in by_device.values()]
        for name, by_device in crypten.generators.items()
    }
    return (
        crypten.is_initialized() and id(comm.get()),
        str(crypten.cfg.config),
        generators,
        torch.get_rng_state().tolist(),
        numpy.random.get_state()[1:3][1],
        random.getstate(),
        crypten.CrypTensor.AUTOGRAD_ENABLED,
        dict(vars(MPCTensor)),
    )


def meddle(x):
    cfg.encoder.precision_bits = 20
    crypten.set_grad_enabled(False)
    torch.rand(1), numpy.random.rand(), random.random(), crypten.rand(2)
    raise KeyError("from the function")


def test_leaves_the_callers_state_alone_even_when_the_function_raises():
    before = state()
    with pytest.raises(KeyError, match="from the function"):
        simulate(meddle, X)
    assert state() == before


def test_one_rank_can_simulate_in_the_middle_of_a_real_run(warm):
    def job():
        secret = crypten.cryptensor(X)
        simulated = None
        if comm.get().get_rank() == 1:
            before = state()
            simulated = simulate(lambda x: x.relu() * 2, X)
            assert state() == before
        return simulated, (secret.relu() * 2).get_plain_text()

    simulated, real = warm().run(job)[1]
    assert simulated.equal(real)


def test_refuses_a_model_of_which_the_rank_holds_only_a_share(warm):
    with pytest.raises(mpcpack.PartyError, match="only one share"):
        warm().run(lambda: simulate(crypten.nn.Linear(6, 1).encrypt(), X))


@pytest.mark.slow
def test_takes_a_model_encrypted_in_a_process_of_one_party():
    script = """if True:
        import crypten, mpcpack, torch
        crypten.init()
        model = crypten.nn.Sequential(crypten.nn.Linear(2, 2), crypten.nn.BatchNorm1d(2))
        model.encrypt().eval()
        assert mpcpack.compare(model, torch.ones(3, 2)).max_error < 0.01
        assert model.encrypted and crypten.cryptensor([2.0]).square().get_plain_text() == 4
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: simulate(X), TypeError, "function or a model"),
        (lambda: simulate(abs, X, world_size=0), ValueError, "from 1 to"),
        (lambda: simulate(abs, X, config={"precision_bits": 8}), ValueError, "encoder.precision"),
        (lambda: simulate(lambda x: x[x > 0], X), NotImplementedError, "torch.where"),
        (lambda: simulate(abs, mpcpack.per_rank(X, X)), TypeError, "each party's tensor"),
        (lambda: simulate(abs, torch.nn.ReLU()), TypeError, "mpcpack.convert"),
        (lambda: simulate(lambda x: simulate(abs, x), X), TypeError, "already encrypted"),
        (lambda: simulate(lambda: comm.get().recv_obj(1)), mpcpack.MpcpackError, "no other part"),
    ],
)
def test_bad_calls_name_the_way_out(call, error, message):
    with pytest.raises(error, match=message):
        call()

from collections import defaultdict
from pathlib import Path

import crypten
import pytest
import torch

from mpcpack import convert, load_shares, save_shares
from mpcpack.errors import MpcpackError

GOLDEN = Path(__file__).parent / "golden"
INPUT = torch.linspace(-2, 2, 18).reshape(6, 3).sin()


def network():
    layers = crypten.nn.Linear(3, 4), crypten.nn.BatchNorm1d(4), crypten.nn.Linear(4, 1)
    return crypten.nn.Sequential(*layers)


def batch():
    return crypten.cryptensor(INPUT)


def train_once(model, optimizer):
    optimizer.zero_grad()
    model(batch()).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_shares_of_every_sort_come_back_bit_for_bit(warm, tmp_path, world_size):
    plain = torch.tensor([[1.5, -2.25], [3.0, 4.0]])

    def save():
        x = crypten.cryptensor(plain, requires_grad=True)
        value = {
            "x": x,
            "more": [x, (crypten.cryptensor(plain, precision=20).t(), "label")],
            "bits": crypten.cryptensor(torch.tensor([5, 6]), ptype=crypten.mpc.binary),
            "bare": crypten.mpc.primitives.ArithmeticSharedTensor(plain),
            "mine": torch.arange(crypten.communicator.get().get_rank() + 1),
        }
        save_shares(value, tmp_path / "new" / "save")
        return x.share

    def load():
        value = load_shares(tmp_path / "new" / "save")
        x, (fine, label) = value["more"]
        assert x is value["x"] and x.requires_grad and label == "label"
        assert not fine.requires_grad
        assert (x * x).get_plain_text().allclose(plain * plain, atol=1e-3)
        assert fine.get_plain_text().equal(plain.t())
        assert value["bits"].get_plain_text().tolist() == [5, 6]
        assert value["bare"].get_plain_text().equal(plain)
        return x.share, len(value["mine"])

    saved = warm(world_size).run(save)
    for rank, (share, length) in enumerate(warm(world_size).run(load)):
        assert share.equal(saved[rank])
        assert length == rank + 1


@pytest.mark.parametrize("target", [None, "plain", "encrypted"])
def test_training_resumes_where_it_stopped(warm, tmp_path, target):
    def sgd(model):
        return crypten.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def go_on(model, optimizer):
        train_once(model, optimizer)
        return {name: tensor.get_plain_text() for name, tensor in model.state_dict().items()}

    def first():
        model = network().encrypt()
        optimizer = sgd(model)
        train_once(model, optimizer)
        save_shares({"model": model, "optimizer": optimizer.state_dict()}, tmp_path)
        return go_on(model, optimizer)

    def second():
        given = target and network().encrypt(target == "encrypted")
        optimizer = sgd(given) if target == "encrypted" else None
        saved = load_shares(tmp_path, given)
        model = saved["model"]
        assert given is None or given is model
        optimizer = optimizer or sgd(model)
        optimizer.load_state_dict(saved["optimizer"])
        return go_on(model, optimizer)

    uninterrupted = warm(2).run(first)[0]
    torch.testing.assert_close(warm(2).run(second)[0], uninterrupted, atol=2e-3, rtol=0)


def test_a_converted_model_resumes_under_a_dealer(warm, tmp_path):
    def torch_model(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        model[1].running_var.uniform_(0.5, 4)
        return model.eval()

    def resume(model):
        return load_shares(tmp_path, model)(batch()).get_plain_text()

    with torch.random.fork_rng():
        trained, fresh = torch_model(0), torch_model(1)
    parties = warm(2, provider="TTP")
    parties.run(lambda model: save_shares(model.encrypt(), tmp_path), convert(trained, INPUT))
    for target in (convert(fresh, INPUT), None):
        result = parties.run(resume, target)[0]
        torch.testing.assert_close(result, trained(INPUT), atol=0.01, rtol=0)


def test_a_model_in_eval_mode_forgets_its_old_variance(warm, tmp_path):
    def job():
        source, target = network(), network().encrypt().eval()
        source._modules["1"].running_var.fill_(9.0)
        save_shares(source.encrypt().eval(), tmp_path)
        load_shares(tmp_path, target)
        assert not any(parameter.requires_grad for parameter in target.parameters())
        return source(batch()).get_plain_text(), target(batch()).get_plain_text()

    torch.testing.assert_close(*warm(2).run(job)[0], atol=0.01, rtol=0)


def test_a_state_dict_is_still_accepted_by_crypten(warm, tmp_path):
    def job():
        source, target = crypten.nn.Linear(3, 2).encrypt(), crypten.nn.Linear(3, 2).encrypt()
        save_shares(source.state_dict(), tmp_path)
        target.load_state_dict(load_shares(tmp_path))
        return target.weight.share.equal(source.weight.share)

    assert warm(2).run(job) == [True, True]


def test_secrets_keep_their_dtypes_and_fractional_bits(warm, tmp_path):
    def job():
        x = crypten.cryptensor(torch.tensor([1.5, -2.0]), requires_grad=True)
        (x * 1e-6).sum().backward()
        sources = [torch.tensor([True, False]), torch.tensor([1, 0]), [1, 2], [187654321.25]]
        secrets = [x, x.grad, x > 0, x.double(), *map(crypten.cryptensor, sources)]
        save_shares(secrets, tmp_path)
        loaded = load_shares(tmp_path)
        assert [each.dtype for each in loaded] == [each.dtype for each in secrets]
        assert (~loaded[4]).get_plain_text().tolist() == [0, 1]
        assert x[loaded[5]].get_plain_text().tolist() == [-2, 1.5]
        return [[each.get_plain_text() for each in group] for group in (loaded, secrets)]

    torch.testing.assert_close(*warm(2).run(job)[0], rtol=0, atol=0)


def test_version_2_files_still_load(warm):
    saved = warm(2).run(
        lambda: {k: x.get_plain_text() for k, x in load_shares(GOLDEN / "v2").items()}
    )
    assert saved[0]["ids"].tolist() == [40123456789, 2] and saved[0]["mask"].tolist() == [1, 0]
    assert saved[0]["price"].item() == 7654321.25


@pytest.mark.parametrize("options", [{}, {"provider": "2PC"}], ids=str)
def test_version_1_files_still_load(warm, options):
    def job():
        saved = load_shares(GOLDEN)
        weight, bits = saved["model"].weight, saved["bits"][0]
        assert (weight * weight).get_plain_text().tolist() == [[2.25, 4]]
        return saved["step"], weight.get_plain_text().tolist(), bits.get_plain_text().tolist()

    assert warm(2, **options).run(job) == [(7, [[1.5, -2.0]], [5])] * 2


def test_outside_a_party_the_error_says_where_to_call(tmp_path, monkeypatch):
    monkeypatch.setattr(crypten, "is_initialized", lambda: False)
    with pytest.raises(MpcpackError, match="inside a party"):
        save_shares(1, tmp_path)


def test_an_optimizers_nested_state_comes_back(warm, tmp_path):
    def job():
        state = defaultdict(dict, {0: {"step": 3, "moments": [batch(), batch() * 2]}})
        save_shares({"state": state, "param_groups": [{"betas": (0.9, 0.99)}]}, tmp_path)
        saved = load_shares(tmp_path)
        assert saved["param_groups"] == [{"betas": (0.9, 0.99)}] and saved["state"][0]["step"] == 3
        return saved["state"][0]["moments"][1].get_plain_text()

    torch.testing.assert_close(warm(2).run(job)[0], INPUT * 2, atol=1e-3, rtol=0)

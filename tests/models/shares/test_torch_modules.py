"""Modules from `encrypt_module`: saved, resumed and revealed."""

import crypten
import pytest
import torch
from torch import nn

from mpcpack import PackError, encrypt_module, load_shares, reveal_model, save_shares

X = torch.linspace(-2, 2, 18).reshape(6, 3).sin()


class Net(nn.Module):
    def __init__(self, seed, tied=True):
        super().__init__()
        torch.manual_seed(seed)
        self.frozen = nn.Linear(3, 3, bias=False).requires_grad_(False)
        self.norm, self.rnn = nn.BatchNorm1d(3), nn.RNNCell(3, 3)
        self.head = nn.Linear(3, 3)
        if tied:
            self.head.weight = self.rnn.weight_ih

    def forward(self, x):
        self.last_input = x
        return self.head(self.rnn(self.norm(self.frozen(x))))


def step(net, optimizer, x):
    optimizer.zero_grad()
    net(x).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("make", "is_encrypted"),
    [
        (lambda net: torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9), True),
        (lambda net: torch.optim.AdamW(net.named_parameters(), lr=0.05), False),
    ],
    ids=["sgd", "adamw"],
)
def test_training_resumes_in_a_later_job(make, is_encrypted, warm, tmp_path):
    def first():
        net = encrypt_module(Net(0))
        step(net, optimizer := make(net), crypten.cryptensor(X))
        save_shares({"net": net, "optimizer": optimizer}, tmp_path)

    def second():
        net = encrypt_module(Net(1)) if is_encrypted else Net(1)
        optimizer = make(net)
        saved = load_shares(tmp_path, net)
        assert saved["net"] is net and net.head.weight is net.rnn.weight_ih
        optimizer.load_state_dict(saved["optimizer"])
        step(net, optimizer, crypten.cryptensor(X))
        revealed = reveal_model(net, dst=1)
        return revealed and revealed.state_dict()

    optimizer = make(expected := Net(0))
    for _ in range(2):
        step(expected, optimizer, X)
    warm().run(first)
    nothing, state = warm().run(second)
    assert nothing is None
    torch.testing.assert_close(state, expected.state_dict(), rtol=0, atol=0.002)


def test_a_module_of_another_build_is_refused_and_left_alone(warm, tmp_path):
    def job():
        save_shares(encrypt_module(Net(0)), tmp_path)
        with pytest.raises(TypeError, match="only your own code can build"):
            load_shares(tmp_path)
        with pytest.raises(
            PackError, match=r"head.weight is \[3, 3\], tied to rnn.weight_ih there"
        ):
            load_shares(tmp_path, untied := Net(0, tied=False))
        assert isinstance(untied.head.weight, nn.Parameter)

    warm().run(job)


def test_a_revealed_module_is_an_ordinary_one_and_shows_no_activation(warm):
    def job():
        net = encrypt_module(nn.ModuleList([Net(0), nn.GRU(3, 2)]))
        net[0].eval()(crypten.cryptensor(X, src=1))
        if revealed := reveal_model(net, dst=0):
            assert isinstance(revealed[0].last_input, crypten.CrypTensor)
            assert all(type(each) is nn.Parameter for each in revealed.parameters())
            assert revealed[0].head.weight is revealed[0].rnn.weight_ih
            assert not revealed[0].frozen.weight.requires_grad
            revealed[1](revealed[0](X))[0].sum().backward()
            assert revealed[1].weight_ih_l0.grad is not None
        return revealed and revealed[0](X)

    torch.testing.assert_close(warm().run(job)[0], Net(0).eval()(X), rtol=0, atol=1e-3)


def test_the_trained_parameters_open_without_the_frozen_ones(warm):
    def job():
        return reveal_model(encrypt_module(Net(0)), dst=1, trainable_only=True)

    parties = warm(record=True)
    nothing, trained = parties.run(job)
    expected = {name: x for name, x in Net(0).named_parameters() if x.requires_grad}
    assert nothing is None
    torch.testing.assert_close(trained, expected, rtol=0, atol=1e-4)
    opened = [event for event in parties.transcript[1] if event.op == "reduce"]
    assert sum(e.value.numel() for e in opened if e.kind == "opened") == sum(
        x.numel() for x in expected.values()
    )

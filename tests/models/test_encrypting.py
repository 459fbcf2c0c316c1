"""One training loop, on plain tensors and on secrets."""

import copy

import crypten
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import mpcpack


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm, self.head = nn.Linear(4, 12), nn.LayerNorm(4), nn.Linear(4, 3)
        self.register_buffer("future", torch.full((4, 4), -torch.inf).triu(1))

    def forward(self, x):
        heads = (each.view(len(x), 4, 2, 2).transpose(1, 2) for each in self.mix(x).chunk(3, -1))
        query, key, value = heads
        weights = (query @ key.transpose(-1, -2) / 2**0.5 + self.future).softmax(-1)
        attended = (weights @ value).transpose(1, 2).contiguous().view(x.shape)
        return self.head(functional.gelu(self.norm(x + attended)).mean(1))


class Particular(nn.Module):
    """Tied and frozen weights, hooks, a buffer that is assigned to, and branches."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("centre", torch.zeros(4))
        self.first.register_forward_hook(lambda module, given, result: result * 2)
        self.tied.register_full_backward_hook(lambda module, given, _: (given[0] * 3,))

    def forward(self, x):
        x = x.mean(1) if x.dim() > 2 else x
        if self.training:
            self.centre = (self.centre + x.mean(0).detach()) / 2
        return self.frozen(self.tied(self.first(x - self.centre).tanh()))


MODULES = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3)),
    "cnn": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 4)),
        nn.Conv2d(1, 2, 3, padding=1, bias=False),
        nn.BatchNorm2d(2),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(8, 3),
    ),
    "lstm": Recurrent,
    "transformer": Transformer,
    "particular": Particular,
}
DATA = torch.randn(8, 4, 4, generator=torch.Generator().manual_seed(1)), torch.arange(8) % 3


def built(name, seed):
    torch.manual_seed(seed)
    return MODULES[name]()


def train(net, x, y):
    optimizer = torch.optim.SGD(net.to("cpu").parameters(), lr=0.2, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    order = torch.Generator().manual_seed(0)
    for _ in range(2):
        for inputs, labels in DataLoader(TensorDataset(x, y), 4, shuffle=True, generator=order):
            optimizer.zero_grad()
            functional.cross_entropy(net(inputs), labels).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    return {**net.state_dict(), "scores": net.eval()(x).detach()}


def opened(values):
    return {
        name: value.get_plain_text() if crypten.is_encrypted_tensor(value) else value
        for name, value in values.items()
    }


@pytest.mark.parametrize("name", MODULES)
def test_one_loop_trains_a_module_on_secrets_as_on_plain_tensors(warm, name):
    def party():
        net = built(name, mpcpack.current_party().rank)
        assert mpcpack.encrypt_module(net, src=1) is net
        return opened(train(net, *map(crypten.cryptensor, DATA)))

    got, expected = warm().run(party)[0], train(built(name, 1), *DATA)
    got.pop("future", None), expected.pop("future", None)
    torch.testing.assert_close(got, expected, atol=2e-3, rtol=0)


def test_an_optimizer_that_was_made_before_follows_and_a_copy_runs(warm):
    def step(net, share, encrypt):
        optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
        encrypt(net)(share(DATA[0])).square().sum().backward()
        optimizer.step()
        twin = copy.deepcopy(net)
        twin.load_state_dict(net.state_dict())
        return opened({"scores": twin(share(DATA[0])).detach()})

    got = warm().run(lambda: step(built("mlp", 0), crypten.cryptensor, mpcpack.encrypt_module))[0]
    expected = step(built("mlp", 0), torch.clone, lambda net: net)
    torch.testing.assert_close(got, expected, atol=2e-3, rtol=0)


def test_small_running_variances_keep_their_digits(warm):
    def layer():
        norm = nn.BatchNorm1d(2, eps=1e-7).eval()
        norm.running_var.copy_(torch.tensor([3e-6, 4e4]))
        return norm

    x = torch.tensor([[0.5, 300.0]])
    got = warm().run(
        lambda: mpcpack.encrypt_module(layer())(crypten.cryptensor(x)).get_plain_text()
    )
    torch.testing.assert_close(got[0], layer()(x).detach(), atol=0, rtol=2e-3)


def test_a_weight_is_opened_once(warm):
    def calls(count):
        net = mpcpack.encrypt_module(nn.Linear(200, 200))
        for _ in range(count):
            net(crypten.cryptensor(torch.ones(1, 200)))

    parties, sent = warm(), []
    for count in (1, 2):
        parties.run(calls, count)
        sent.append(parties.cost.bytes)
    assert sent[1] - sent[0] < sent[0] / 20


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda net: net.__setitem__(3, nn.Linear(8, 4)), r"3\.weight +float32\[4, 8\]"),
        (lambda net: net[1].bias.requires_grad_(False), r"1\.bias"),
        (lambda net: net.append(nn.PReLU()), r"4\.weight"),
    ],
)
def test_modules_that_differ_are_a_desync_that_names_the_parameter(change, named):
    def party():
        net = built("mlp", 0)
        if mpcpack.current_party().rank:
            change(net)
        mpcpack.encrypt_module(net)

    with pytest.raises(mpcpack.DesyncError, match=named):
        mpcpack.launch(party)

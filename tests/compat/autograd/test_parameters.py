import crypten
import pytest
import torch

import mpcpack

DATA = torch.tensor([[1.0, -2.0], [0.5, 3.0]])


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 1)


def cryptens_linear():
    torch.manual_seed(0)
    return crypten.nn.Linear(2, 1)


def converted_linear():
    return crypten.nn.from_pytorch(linear(), DATA).train()


def train(model, optimizer, data):
    for _ in range(3):
        optimizer.zero_grad()
        model(data).square().mean().backward()
        optimizer.step()
    return model(data)


@pytest.mark.parametrize("make", [cryptens_linear, converted_linear])
def test_an_optimizer_made_before_encrypt_trains_the_encrypted_model(warm, make):
    def party():
        model = make()
        optimizer = crypten.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        return train(model.encrypt(), optimizer, crypten.cryptensor(DATA)).get_plain_text()

    model = linear()
    expected = train(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), DATA)
    torch.testing.assert_close(warm(2).run(party)[0], expected, atol=2e-3, rtol=0)


def test_a_batchnorm_in_evaluation_mode_uses_the_variance_that_is_loaded():
    def normalize(x):
        trained, fresh = crypten.nn.BatchNorm1d(1), crypten.nn.BatchNorm1d(1).encrypt().eval()
        trained.running_var.fill_(4)
        fresh.load_state_dict(trained.encrypt().state_dict())
        return fresh(x)

    assert mpcpack.simulate(normalize, torch.tensor([[2.0]])).item() == pytest.approx(1, abs=0.01)

"""The provider "2PC" as a user meets it."""

import crypten
import pytest
import torch
from crypten.mpc.primitives import BinarySharedTensor

import mpcpack
from mpcpack.testing import assert_no_leak
from mpcpack.wire.steps import current_steps

X = torch.tensor([[3.0, -2.0], [-1.0, 40.0]])


@pytest.fixture
def two(warm):
    return warm(2, provider="2PC", checks=True, record=True, seed=1)


def maths(x):
    x = x.requires_grad_()
    positive, layers = x.abs(), torch.nn.functional
    results = [x.relu(), x * x, x @ x, x.softmax(-1), positive.log(), positive.sqrt(), 1 / x]
    results += [(x / 8).exp(), layers.gelu(x), x.sigmoid(), layers.layer_norm(x, (2,)), x * 0.3]
    result = torch.stack(results)
    result.sum().backward()
    return torch.cat([result.detach(), x.grad[None]])


def test_maths_and_gradients_agree_with_torch_and_a_seed_repeats(two):
    def job():
        result = maths(crypten.cryptensor(X))
        return result.share, result.get_plain_text()

    [(share, result), _], [(again, _), _] = two.run(job), two.run(job)
    torch.testing.assert_close(result, maths(X.clone()), atol=1e-3, rtol=1e-4)
    assert torch.equal(share, again)


def test_set_up_is_made_when_first_needed_and_shows_apart(two):
    two.run(lambda: (crypten.cryptensor(X) + 1).get_plain_text())
    assert (two.cost.rounds, two.cost.setup_rounds, two.cost.setup_bytes) == (1, 0, 0)
    two.run(lambda: crypten.cryptensor(X).relu().relu().shape)
    cost = two.cost
    assert (cost.rounds, cost.setup_rounds, cost.dealer_requests) == (14, 3, 0)
    assert cost.bytes < 8 * 150 < 10_000 < cost.setup_bytes < 120_000
    assert f"set-up: 3 rounds, {cost.setup_bytes:,} bytes" in str(cost)
    seen = [event for event in two.transcript[0] if event.kind == "received"]
    assert [event.step for event in seen] == list(range(1, 18))
    assert 2 * sum(event.value.nbytes for event in seen) == cost.bytes + cost.setup_bytes


def test_what_asks_crypten_for_tuples_is_served(two):
    def job():
        a, b = BinarySharedTensor(torch.tensor([12, -1])), BinarySharedTensor(torch.tensor([10]))
        x = crypten.cryptensor(X)
        back = x.to(crypten.mpc.binary).to(crypten.mpc.arithmetic)
        provider = crypten.mpc.get_default_provider()
        tuples = *provider.generate_additive_triple((3,), (3,), "matmul"), *provider.square((2,))
        opened = [each.get_plain_text() for each in (a & b, back, crypten.rand(500))]
        return *opened, [each.reveal() for each in tuples]

    both, back, uniform, (a, b, c, root, square) = two.run(job)[0]
    assert both.tolist() == [8, 10]
    assert torch.equal(back, X)
    assert 0 <= uniform.min() < 0.02 < 0.45 < uniform.mean() < 0.55 < 0.98 < uniform.max() < 1
    assert torch.equal(a @ b, c)
    assert torch.equal(root * root, square)


def test_a_matrix_is_encrypted_once_until_either_share_changes(two):
    data, weights = torch.randn(2000, 30), torch.randn(30, 1)

    def job():
        x, ledger, results = crypten.cryptensor(data), current_steps("test").ledger, []

        def measure(left, right):
            right, before = crypten.cryptensor(right), ledger.sent
            results.append(((left @ right).get_plain_text(), ledger.sent - before))

        measure(x, weights)
        measure(x, weights)
        measure(x.t(), data[:, :1])
        if mpcpack.current_party().rank == 1:
            x.share.numpy()[0, 0] += 5 << 16
        measure(x, weights)
        return results

    results, sizes = zip(*two.run(job)[0], strict=True)
    changed = data.clone()
    changed[0, 0] += 5
    expected = data @ weights, data @ weights, data.t() @ data[:, :1], changed @ weights
    torch.testing.assert_close(results, expected, atol=2e-3, rtol=1e-4)
    assert sizes[1] < sizes[0] / 3
    assert sizes[2] < sizes[0] * 0.6


def test_a_lost_message_of_the_set_up_is_named():
    with pytest.raises(mpcpack.DesyncError, match="step 2"):
        mpcpack.launch(
            lambda: crypten.cryptensor(X).relu().shape,
            provider="2PC",
            checks=True,
            faults=[mpcpack.Fault("drop", rank=1, step=2)],
        )


def test_three_parties_are_refused():
    with pytest.raises(ValueError, match='provider="2PC" is for two parties'):
        mpcpack.launch(print, world_size=3, provider="2PC")


@pytest.mark.slow
@pytest.mark.parametrize("owner", [0, 1])
def test_neither_party_can_tell_two_secrets_apart(owner):
    def protocol(secret):
        x = crypten.cryptensor(secret, src=owner)
        (x * x).sigmoid()

    assert_no_leak(protocol, X[0], X[1], owner=owner, runs=32, provider="2PC")

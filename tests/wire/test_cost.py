import copy
import dataclasses
import json

import crypten
import crypten.communicator as comm
import pytest
import torch

from mpcpack import Network, PartyError, current_party
from mpcpack.testing import cost_budget


def ones(*shape):
    return crypten.cryptensor(torch.ones(*shape))


@pytest.mark.parametrize("n", [2, 3])
def test_rounds_and_bytes_follow_from_the_protocol(warm, n):
    def spent(job):
        parties = warm(n, engine="crypten")
        parties.run(job)
        return parties.cost.rounds, parties.cost.bytes

    def opening(elements):
        return n * (n - 1) * 8 * elements

    # Beyond two parties a product is truncated by a scatter and a gather of its size.
    def truncation(elements):
        return 0 if n == 2 else 2 * (n - 1) * 8 * elements

    rounds = 1 if n == 2 else 3
    assert spent(lambda: ones(10).get_plain_text()) == (1, opening(10))
    assert spent(lambda: ones(10).get_plain_text(dst=0)) == (1, (n - 1) * 80)
    assert spent(lambda: (ones(10) * ones(10)).size()) == (rounds, opening(20) + truncation(10))
    assert spent(lambda: (ones(2, 3) @ ones(3, 4)).size()) == (rounds, opening(18) + truncation(8))


def test_bytes_are_true_sizes_by_rank(warm):
    def job():
        comm.get().broadcast(torch.zeros(10, dtype=torch.int8), 1)
        if current_party().rank == 0:
            comm.get().send(torch.zeros(3), 2)
        elif current_party().rank == 2:
            comm.get().recv(torch.zeros(3), 0)

    warm(3).run(job)
    cost = warm(3).cost
    assert (cost.bytes, cost.sent, cost.received) == (32, (12, 20, 0), (10, 0, 22))
    assert sum(spent.bytes for spent in cost.by_line.values()) == 32


def test_dealer_traffic_is_counted_apart(warm):
    warm().run(lambda: (ones(100) * ones(100)).size())
    cost = warm().cost
    assert (cost.rounds, cost.bytes, cost.dealer_requests) == (1, 3200, 1)
    assert 800 < cost.dealer_bytes < cost.bytes


@pytest.mark.parametrize("verbose", [False, True])
def test_cryptens_statistics_give_the_counts_since_their_reset(warm, verbose):
    def job():
        crypten.cfg.communicator.verbose = verbose
        ones(3).get_plain_text()
        crypten.reset_communication_stats()
        ones(100) * ones(100)
        return comm.get().get_communication_stats()

    for stats in warm().run(job):
        assert (stats["rounds"], stats["bytes"], stats["time"] > 0) == (1, 3200, True)


def test_cost_is_broken_down_by_line_and_layer(warm):
    class Net(crypten.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = crypten.nn.Sequential(crypten.nn.Linear(3, 2), crypten.nn.ReLU())

        def forward(self, x):
            return self.body(x)

    def job():
        y = Net().encrypt()(ones(1, 3))
        y.get_plain_text()

    warm(engine="crypten").run(job)
    cost = warm(engine="crypten").cost
    assert cost.by_layer.keys() == {"body.0", "body.1"}
    assert cost.by_layer["body.0"] == (1, 2 * 8 * (3 + 6))
    assert cost.by_line[f"test_cost.py:{job.__code__.co_firstlineno + 2}"] == (1, 32)
    assert "y.get_plain_text()" in str(cost)
    assert json.loads(cost.to_json())["by_layer"]["body.0"] == {"rounds": 1, "bytes": 144}
    assert copy.deepcopy(cost) == cost
    with pytest.raises(dataclasses.FrozenInstanceError):
        cost.rounds = 0


def test_the_estimate_is_latency_by_rounds_plus_transfer(warm):
    warm().run(lambda: [ones(1000).get_plain_text() for _ in range(5)])
    estimate = warm().cost.estimate(Network(latency=0.1, bandwidth=64_000))
    assert estimate == pytest.approx(5 * (0.1 + 1))


def test_a_failed_job_has_no_cost(warm):
    warm().run(lambda: None)
    with pytest.raises(PartyError):
        warm().run(lambda: 1 / 0)
    assert warm().cost is None


def test_a_budget_counts_its_own_block_and_shows_what_spent_it(warm):
    def job(**limits):
        x = ones(10)
        x.get_plain_text()
        with cost_budget(**limits):
            (x * x).get_plain_text()

    warm().run(job, rounds=2, bytes=320)
    for limits in ({"rounds": 1}, {"bytes": 319}):
        with pytest.raises(PartyError, match=r"(?s)over budget.*2 +320  \(x \* x\)") as caught:
            warm().run(job, **limits)
        assert isinstance(caught.value.__cause__, AssertionError)


def test_a_budget_outside_a_party_is_refused():
    with pytest.raises(RuntimeError, match="only inside a party"), cost_budget(rounds=1):
        pass

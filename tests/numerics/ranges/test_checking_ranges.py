from functools import partial
from unittest import mock

import crypten
import crypten.communicator as comm
import numpy
import pytest
import torch

import mpcpack
from mpcpack.numerics import checking_ranges
from mpcpack.runtime.ranges.watcher import Reporter
from mpcpack.wire.steps import current_steps


def report_of(body):
    try:
        with checking_ranges():
            body()
    except AssertionError as error:
        return str(error)
    return None


@pytest.mark.parametrize("world_size", [2, 3])
def test_every_rank_gets_the_finding(warm, world_size):
    def body():
        mine = torch.tensor([600.0 if comm.get().get_rank() == 1 else 0.0])
        crypten.cryptensor(mine, src=1).sigmoid()

    for report in warm(world_size, engine="crypten").run(report_of, body):
        assert report.startswith("sigmoid at test_checking_ranges.py")
        assert "value seen:  600" in report


def test_the_finding_explains_the_bodys_own_failure(warm):
    def body():
        assert crypten.cryptensor([1e9]).square().get_plain_text() == 1e18

    assert "overflows the 64-bit ring" in warm().run(report_of, body)[0]


def test_other_errors_pass_through_unchanged(warm):
    def body():
        with pytest.raises(TypeError, match="not str"):
            crypten.cryptensor([1.0]) + "one"
        raise AssertionError("the test's own")

    assert warm().run(report_of, body) == ["the test's own"] * 2


def test_a_simulation_inside_the_block_is_not_checked(warm):
    def body():
        mpcpack.simulate(lambda x: x.exp(), torch.tensor([10.0]), engine="crypten")

    assert warm().run(report_of, body) == [None, None]


def train():
    model = crypten.nn.Sequential(crypten.nn.Linear(3, 2), crypten.nn.Sigmoid()).encrypt()
    labels = crypten.cryptensor(torch.eye(2))
    loss = crypten.nn.CrossEntropyLoss()(model(crypten.cryptensor(torch.rand(2, 3) / 100)), labels)
    loss.backward()
    model.update_parameters(0.1)
    return [parameter.share for parameter in model.parameters()]


def test_checking_changes_no_share_and_costs_no_message(warm):
    outcomes, parties = [], warm(seed=0)
    for job in (train, lambda: checking_ranges()(train)()):
        shares = [[share.tolist() for share in rank] for rank in parties.run(job)]
        outcomes.append((shares, parties.cost.rounds, parties.cost.bytes))
    assert outcomes[0] == outcomes[1]


def test_the_shares_meet_in_the_launcher_and_no_rank_receives_any(warm):
    def job():
        received = sum(current_steps("").mailbox.received)
        report = report_of(lambda: crypten.cryptensor([1e14, 1e14], src=1).sum())
        return report, sum(current_steps("").mailbox.received) - received

    for report, messages in warm(check_overflow=False).run(job):
        assert report.startswith("sum at") and messages == 0


def test_without_a_launcher_the_parties_examine_the_shares_themselves(warm):
    def job():
        with mock.patch.object(Reporter, "of_job", None):
            return report_of(lambda: crypten.cryptensor([1e9], src=1).square())

    assert all(report.startswith("square at") for report in warm().run(job))


@pytest.mark.parametrize("engine", ["native", "crypten"])
def test_a_call_in_cryptens_own_spelling_is_checked_too(warm, engine):
    def spelt(value):
        x = crypten.cryptensor([[value, 1.0]])
        x.index_add(0, torch.arange(1), tensor=x).sub(value=1).mul(numpy.ones(2))
        x[None].conv1d(torch.ones(1, 1, 2), padding=1)

    assert warm(engine=engine).run(report_of, partial(spelt, 2.0)) == [None, None]
    assert warm(engine=engine).run(report_of, partial(spelt, 1e14))[0].startswith("index_add at")


def test_a_block_keeps_its_finding_past_an_inner_block(warm):
    def body():
        crypten.cryptensor([1e9]).square()
        assert report_of(lambda: crypten.cryptensor([2.0]).square()) is None

    assert all(report.startswith("square at") for report in warm().run(report_of, body))

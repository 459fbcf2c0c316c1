"""Functions of the user's that the dealer runs."""

import os
import threading

import crypten
import pytest
import torch
from torch.distributed import ReduceOp

import mpcpack
from mpcpack.wire.steps import current_steps


def doubled(r):
    return 2 * r


@mpcpack.dealt(xor=(False, False, True, False))
def mixed(random, shape, *, flag=False):
    r = random(shape)
    return r, doubled(r), r, torch.tensor(os.getpid() if flag else 0)


@mpcpack.dealt
def failing(random, result):
    return {"floats": torch.ones(2), "nothing": None, "one": random(2, 3)}[result]


def opened():
    wire, x = crypten.communicator.get(), crypten.cryptensor([1.5])
    x = x * x  # the built-in protocols draw from the same streams, before and after
    shares = mixed(torch.Size([40, 2]), flag=True)
    ops = ReduceOp.SUM, ReduceOp.SUM, ReduceOp.BXOR, ReduceOp.SUM
    r, twice, by_xor, pid = (wire.all_reduce(*pair) for pair in zip(shares, ops, strict=True))
    assert torch.equal(twice, 2 * r) and torch.equal(by_xor, r) and r.shape == (40, 2)
    assert r.unique().numel() == 80 and r.double().abs().max() > 2**62
    assert not torch.equal(r, wire.all_reduce(mixed((40, 2))[0]))
    assert (x * x).get_plain_text() == 1.5**4
    return pid.item() == os.getpid(), torch.equal(shares[0], r)


@pytest.mark.parametrize(
    ("world_size", "options", "deals"),
    [(2, {}, [False] * 2), (3, {"provider": "TFP"}, [True, False, False])],
)
def test_each_party_gets_shares_of_what_the_dealer_made(warm, world_size, options, deals):
    assert warm(world_size, **options).run(opened) == [(each, False) for each in deals]


def test_a_simulation_deals_to_itself():
    assert mpcpack.simulate(opened) == (True, True)


def test_what_is_dealt_is_counted_and_recorded():
    with mpcpack.Parties(record=True) as parties:
        share, _ = parties.run(lambda: failing("one"))
    assert (parties.cost.rounds, parties.cost.dealer_requests) == (0, 1)
    assert parties.cost.dealer_bytes > 48
    [event], () = parties.transcript
    assert (event.op, event.value.tolist()) == ("dealer", share.flatten().tolist())


def test_a_mistake_is_named_on_every_party_and_they_go_on(warm):
    def job():
        for argument, error, words in [
            ("floats", RuntimeError, "(?s)failing.*integer tensors, not float32"),
            ("nothing", RuntimeError, "not NoneType"),
            ("other", RuntimeError, "(?s)test_own.py.*KeyError: 'other'"),
            (threading.Lock(), RuntimeError, "could not be sent"),
            ([crypten.cryptensor(1.0)], TypeError, "takes no secret"),
        ]:
            with pytest.raises(error, match=words):
                failing(argument)
        with (
            crypten.cfg.temp_override({"mpc.provider": "2PC"}),
            pytest.raises(RuntimeError, match=r"dealt failing.* needs a dealer"),
        ):
            failing("one")
        return opened()

    assert warm().run(job) == [(False, False)] * 2


def test_between_hosts_both_the_party_and_the_dealer_refuse(warm):
    @mpcpack.dealt
    def move_the_dealer(random):
        current_steps("a test").between_hosts = True
        return 0

    def job():
        move_the_dealer()
        steps = current_steps("a test")
        steps.between_hosts = True
        with pytest.raises(RuntimeError, match=r"dealt failing\(\) is refused between hosts"):
            failing("one")
        steps.between_hosts = False
        failing("one")

    with pytest.raises(mpcpack.PartyError, match=r"(?s)dealer.*dealt is refused between hosts"):
        mpcpack.launch(job)

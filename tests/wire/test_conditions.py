"""Networks, faults and transcripts."""

import time

import crypten
import crypten.communicator as comm
import pytest
import torch

import mpcpack
from mpcpack import DesyncError, Fault, Network, PartyError, PartyTimeout


def open_three():
    return [
        crypten.cryptensor(torch.tensor(value)).get_plain_text().item() for value in (1.0, 2.0, 3.0)
    ]


def test_a_network_asks_for_the_delays_that_its_figures_predict():
    def job():
        from unittest import mock

        clock = [0.0]

        def sleep(seconds):
            clock[0] += seconds

        with mock.patch(
            "mpcpack.wire.steps.time", mock.Mock(sleep=sleep, perf_counter=lambda: clock[0])
        ):
            for _ in range(4):
                comm.get().all_reduce(torch.zeros(1000, dtype=torch.int8))
        return clock[0]

    slept = mpcpack.launch(job, network=Network(latency=2, bandwidth=8000))
    assert slept == pytest.approx([4 * (2 + 1)] * 2)


def test_a_kill_strikes_at_its_step(capsys):
    def job():
        for step in range(1, 4):
            comm.get().barrier()
            crypten.print("passed", step, dst=1)

    with pytest.raises(PartyError, match="rank 1 was killed by SIGKILL"):
        mpcpack.launch(job, faults=Fault("kill", rank=1, step=3))
    assert capsys.readouterr().out == "passed 1\npassed 2\n"


def test_a_stall_is_a_timeout_and_no_desync(time_is_up):
    time_is_up()
    with pytest.raises(PartyTimeout) as caught:
        mpcpack.launch(open_three, faults=[Fault("stall", rank=1, step=1)], timeout=120)
    assert caught.value.rank == 1


def test_a_stall_with_a_length_passes():
    started = time.monotonic()
    assert mpcpack.launch(open_three, faults=Fault("stall", 0, seconds=0.5)) == [[1, 2, 3]] * 2
    assert time.monotonic() - started >= 0.5


@pytest.mark.parametrize("step", [2, 3])
def test_a_dropped_message_is_noticed_and_named(step):
    with pytest.raises(DesyncError, match=f"(?s)at step {step}.*lost"):
        mpcpack.launch(open_three, faults=Fault("drop", rank=0, step=step), timeout=60)


def test_the_next_message_does_not_pass_for_a_dropped_one():
    def job():
        if comm.get().get_rank() == 1:
            return comm.get().recv(torch.zeros(1), 0)
        return [comm.get().send(torch.tensor([value]), 1) for value in (1.0, 2.0)]

    with pytest.raises(DesyncError, match="lost"):
        mpcpack.launch(job, faults=Fault("drop", rank=0, step=1), timeout=60)


@pytest.mark.parametrize("transport", ["gloo", "shm"])
def test_a_corrupt_message_spoils_one_value_on_the_receiver_repeatably(transport):
    options = {"faults": Fault("corrupt", rank=0, step=2), "seed": 1, "transport": transport}
    with mpcpack.Parties(**options) as parties:
        sender, receiver = parties.run(open_three)
        assert parties.run(open_three) == [sender, receiver]
    assert sender == [1, 2, 3]
    assert [got == sent for got, sent in zip(receiver, sender, strict=True)] == [True, False, True]


def three_kinds_of_step():
    wire, rank = comm.get(), comm.get().get_rank()
    total = wire.all_reduce([torch.ones(2, 1), torch.tensor(5)], batched=True)
    told = wire.broadcast(torch.tensor([7], dtype=torch.int16), 1)
    last = wire.send(torch.tensor([2.5]), 0) if rank else wire.recv(torch.zeros(1), 1).item()
    return [each.tolist() for each in (*total, told)], last


def test_a_change_is_applied_to_each_tensor_that_a_rank_sends():
    faults = [
        Fault("corrupt", 1, step, change=lambda x, k=step: x.mul_(k + 1)) for step in (1, 2, 3)
    ]
    deceived, cheat = mpcpack.launch(three_kinds_of_step, faults=faults)
    assert deceived == ([[[3.0], [3.0]], 15, [21]], 10.0)
    assert cheat == ([[[2.0], [2.0]], 10, [7]], None)


def test_a_change_that_does_not_fit_is_named():
    with pytest.raises(ValueError, match='function for a "corrupt" fault'):
        Fault("drop", rank=1, change=abs)
    with pytest.raises(mpcpack.PartyError, match=r"int64 tensor .* not torch.float32"):
        mpcpack.launch(open_three, faults=Fault("corrupt", rank=1, change=lambda x: x + 0.5))


def test_a_fault_that_never_strikes_is_reported():
    with pytest.warns(RuntimeWarning, match="never struck: rank 0 took 3 steps"):
        mpcpack.launch(open_three, faults=Fault("kill", rank=0, step=4))


def test_the_transcript_has_what_each_party_received_and_opened(warm):
    def job():
        x = crypten.cryptensor(torch.tensor([1.5]))
        x.get_plain_text(dst=1)
        return x.share

    with mpcpack.Parties(record=True) as parties:
        shares = parties.run(job)
    nothing, (received, opened) = parties.transcript
    assert nothing == ()
    assert (received.kind, received.source, received.value) == ("received", 0, shares[0])
    assert (opened.kind, opened.value.item()) == ("opened", 1.5 * 2**16)
    assert opened.site.source == "x.get_plain_text(dst=1)"
    warm().run(job)
    assert warm().transcript is None

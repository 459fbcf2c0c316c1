"""Every call gives what torch.distributed would, on both transports."""

import crypten.communicator as comm
import pytest
import torch
import torch.distributed as dist

from mpcpack import current_party

DTYPES = [torch.int64, torch.int8, torch.bool, torch.bfloat16, torch.float64, torch.complex64]


@pytest.fixture(params=["gloo", "shm"])
def three(request, warm):
    return warm(3, transport=request.param)


def mine(shape=(2, 3), dtype=torch.int64, rank=None):
    rank = current_party().rank if rank is None else rank
    return (torch.arange(torch.Size(shape).numel()) % 5 + rank).reshape(shape).to(dtype)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (300_000,)])
def test_collectives_agree_with_arithmetic(three, shape):
    def job():
        c, x = comm.get(), mine(shape)
        return {
            "all_reduce": c.all_reduce(x),
            "xor": c.all_reduce(x, op=dist.ReduceOp.BXOR),
            "reduce": c.reduce(x, 1),
            "gather": c.gather(x, 2),
            "all_gather": c.all_gather(x),
            "scatter": c.scatter([x, x + 1, x + 2], 1),
            "broadcast": c.broadcast(x.clone(), 2),
            "untouched": x,
        }

    a, b, c = each = [mine(shape, rank=rank) for rank in range(3)]
    for rank, got in enumerate(three.run(job)):
        expected = {
            "all_reduce": a + b + c,
            "xor": a ^ b ^ c,
            "reduce": a + b + c if rank == 1 else None,
            "gather": each if rank == 2 else [None],
            "all_gather": each,
            "scatter": b + rank,
            "broadcast": c,
            "untouched": each[rank],
        }
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_a_batch_of_any_dtypes_and_strides_is_one_round(three):
    def job():
        batch = [mine(dtype=dtype).T for dtype in DTYPES] + [mine((40_000,))[::2]]
        return comm.get().broadcast(batch, 1, batched=True)

    expected = [mine(dtype=dtype, rank=1).T for dtype in DTYPES] + [mine((40_000,), rank=1)[::2]]
    for got in three.run(job):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert three.cost.rounds == 1


def test_a_message_larger_than_the_kept_memory_passes_twice(three):
    def job():
        return [comm.get().reduce(mine((5_000_000,)), 0) for _ in range(2)][-1]

    expected = sum(mine((5_000_000,), rank=rank) for rank in range(3))
    assert torch.equal(three.run(job)[0], expected)


def test_a_parameter_is_broadcast_in_place(three):
    def job():
        weight = torch.nn.Parameter(mine(dtype=torch.float32))
        comm.get().broadcast(weight, 2)
        return weight.detach()

    torch.testing.assert_close(three.run(job), [mine(dtype=torch.float32, rank=2)] * 3)


def test_many_sends_may_overtake_a_barrier_and_be_awaited_out_of_order(three):
    def job():
        c, rank = comm.get(), current_party().rank
        sends = [c.isend(torch.tensor(100 * rank + i), (rank + 1) % 3) for i in range(80)]
        c.barrier()
        slots = [torch.tensor(0) for _ in range(80)]
        for request in reversed([c.irecv(slot, (rank - 1) % 3) for slot in slots]):
            request.wait()
        for request in sends:
            request.wait()
        return [slot.item() for slot in slots]

    assert three.run(job) == [[100 * sender + i for i in range(80)] for sender in (2, 0, 1)]


@pytest.mark.parametrize("waits_in", ["send", "barrier"])
def test_an_open_receive_takes_a_large_message_while_its_rank_waits_elsewhere(three, waits_in):
    def job():
        c, rank, x = comm.get(), current_party().rank, mine((5_000_000,))
        slot = torch.empty_like(x)
        request = c.irecv(slot, (rank - 1) % 3)
        if waits_in == "send" or rank == 0:
            c.send(x, (rank + 1) % 3)
        c.barrier()
        if waits_in == "barrier" and rank != 0:
            c.send(x, (rank + 1) % 3)
        request.wait()
        return slot[0].item()

    assert three.run(job) == [2, 0, 1]


def test_a_receive_from_anyone_takes_both_senders(three):
    def job():
        c, rank = comm.get(), current_party().rank
        if rank:
            c.send(torch.tensor([rank]), 0)
        got = [] if rank else sorted(c.recv(torch.tensor([0])).item() for _ in range(2))
        return got, c.all_reduce(torch.tensor(1)).item()

    assert three.run(job) == [([1, 2], 3), ([], 3), ([], 3)]


def test_a_long_one_way_stream_arrives_in_order(three):
    def job():
        return [
            comm.get().broadcast(torch.tensor(i + current_party().rank), 0).item()
            for i in range(500)
        ]

    assert three.run(job) == [list(range(500))] * 3


def test_objects_travel_without_the_storage_behind_a_view(warm):
    def job():
        table = torch.arange(1000)
        return comm.get().broadcast_obj({"row": table[:2]}, 0)["row"].untyped_storage().nbytes()

    assert warm().run(job)[1] == 16


def test_an_object_from_a_peer_cannot_name_a_function(warm):
    def job():
        if current_party().rank == 0:
            return comm.get().send_obj(print, 1)
        with pytest.raises(ValueError, match="restricted"):
            comm.get().recv_obj(0)
        return "refused"

    assert warm().run(job) == [None, "refused"]


def test_torchs_own_calls_work_beside_and_with_the_communicator(warm):
    def job():
        c, x = comm.get(), mine((2,))
        dist.all_reduce(x)
        if current_party().rank == 0:
            dist.send(x, dst=1, group=c.main_group)
            return x
        return c.recv(torch.zeros_like(x), 0)

    torch.testing.assert_close(warm().run(job), [torch.tensor([1, 3])] * 2)

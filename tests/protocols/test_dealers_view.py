"""What rank 0 asks of the dealer follows from shapes and types, and is what the protocols need."""

import json

import crypten
import numpy as np
import pytest
import torch

from mpcpack import protocols
from mpcpack.wire.steps import current_steps

C = crypten.cryptensor


class Row(crypten.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_parameter("weights", torch.ones(3, 20, 20))

    def forward(self, x, index):
        return x @ self.weights[index]


def sent_to_the_dealer(number, index):
    mailbox, sent = current_steps("a test").mailbox, []
    send = mailbox.send

    def recording(peer, header, parts):
        if peer == crypten.communicator.get().get_world_size():
            sent.append((header, b"".join(parts)))
        send(peer, header, parts)

    mailbox.send = recording
    try:
        x, matrix = C(torch.full((2, 20), 0.5)), torch.eye(20, dtype=torch.float64) * number
        results = [x / number, x * number, (x > 0) * number, number / x, x @ matrix, x < number]
        results.append(Row().encrypt()(x, index))
    finally:
        del mailbox.send
    wanted = [0.5 / number, 0.5 * number, number, 2 * number, 0.5 * number, 1 * (number > 0.5), 10]
    got = [each.get_plain_text()[0, 0].item() for each in results]
    assert got == pytest.approx(wanted, rel=1e-6, abs=2e-5)
    return sent


@pytest.mark.parametrize("world_size", [2, 3])
def test_nothing_that_the_dealer_receives_depends_on_a_public_value(warm, world_size):
    def job():
        known = [(73.0, 0), (64.0, 1), (1.0, 2), (0.25, 0), (-1e-5, 1), (123456.789, 2)]
        return [sent_to_the_dealer(*pair) for pair in known]

    first, *others = warm(world_size).run(job)[0]
    assert "widening" in {request[0] for _, body in first for request in json.loads(body)}
    assert others == [first] * len(others)


def test_a_whole_factor_takes_no_round(warm):
    (parties := warm()).run(lambda: (C([1.0]) * 2.0 / 0.5) @ torch.ones(1, 3) is None)
    assert parties.cost.rounds == 0


def product(ops, x, y, how):
    return ops.multiply(x, y, how[0], wide=True) if isinstance(how[0], int) else ops.shift(x, 16)


def test_a_plan_serves_only_operands_that_take_the_same_steps(warm):
    def job():
        x, total = C([[3.0, -2.0], [-1.0, 4.0]]), C([2.0, 4.0]).sum()
        quotients = [each.get_plain_text().item() for each in (1 / total, (x > 0).sum() / total)]
        ops, (a, b) = protocols.current(), x.share.numpy()
        calls = (a, b, (16,)), (a, a, (16,)), (a, b, (16.0,)), (a, b, [16])
        return quotients, [ops.open(ops.as_one(product, *call))[0][0] >> 16 for call in calls]

    for world_size in (2, 3, 2):
        quotients, products = warm(world_size).run(job)[0]
        assert quotients == pytest.approx([1 / 6, 1 / 3], abs=2e-5)
        assert products == [-3, 9, 0, -3]


def test_a_protocol_that_leaves_its_plan_is_an_error_and_no_hang(warm):
    def by_value(ops, x, public):
        return ops.shift(x, int(public[0]))

    def job():
        for shift in (3, 4):
            protocols.current().as_one(by_value, C([1.0]).share.numpy(), np.array([shift]))

    with pytest.raises(Exception, match="the dealer was asked for"):
        warm().run(job)

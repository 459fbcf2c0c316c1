import math

import crypten
import numpy as np
import pytest
import torch

UNENCODABLE = [
    torch.tensor([1, math.nan, math.nan, 3]),
    torch.tensor([0, -math.inf]).half(),
    torch.tensor([2**47]),
    np.array([[-1.5e14]]),
    [1.0, math.inf],
    math.nan,
]


def test_only_the_owner_refuses_what_the_ring_cannot_hold(warm):
    def party():
        refusals = []
        for value in UNENCODABLE:
            try:
                crypten.cryptensor(value, src=1)
            except ValueError as error:
                refusals.append(str(error))
        return refusals, crypten.cryptensor(torch.tensor([-(2.0**46)])).get_plain_text().item()

    (bystander, _), (owner, afterwards) = warm(2).run(party)
    assert bystander == []
    assert ["NaN" in text for text in owner] == [True, False, False, False, False, True]
    assert "2^47 or more" in owner[1]
    assert afterwards == -(2.0**46)


def test_a_placeholder_may_hold_anything(warm):
    def party():
        mine = torch.tensor(
            [1.0, 2.0] if crypten.communicator.get().get_rank() == 0 else [math.nan, 1e30]
        )
        return crypten.cryptensor(mine).get_plain_text().tolist()

    assert warm(2).run(party)[1] == [1, 2]


def test_every_party_refuses_an_infinite_public_operand(warm):
    def party():
        with pytest.raises(ValueError, match="large finite number"):
            crypten.cryptensor(torch.zeros(2)) + torch.tensor([0, -math.inf])

    warm(2).run(party)


def test_a_product_with_no_room_is_refused(warm):
    def party():
        two, three = (crypten.cryptensor([value], precision=32) for value in (2.0, 3.0))
        for product in (lambda: two * three, two.square, lambda: two @ three, lambda: two * 1.5):
            with pytest.raises(ValueError, match="32 and 32 fractional bits"):
                product()
        return ((two + three) * 3 * (two > 0)).get_plain_text().item()

    assert warm(2).run(party)[0] == 15

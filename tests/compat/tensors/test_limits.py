import math

import crypten
import numpy as np
import pytest
import torch

import mpcpack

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


@pytest.mark.parametrize("engine", ["crypten", "native"])
def test_uninitialized_memory_may_be_shared_and_filled_but_not_read(warm, engine):
    def shared(*bits):
        return crypten.cryptensor(torch.tensor(bits, dtype=torch.int32).view(torch.float32))

    def fill():
        whole, by_parts = shared(-1, 0x7F12_3457), shared(0x6543_2171, 0x7FFF)
        crypten.nn.init.ones_(whole)
        by_parts[0] = 2
        by_parts[1] = by_parts[0] + 1
        return (whole * by_parts).get_plain_text().tolist()

    assert warm(2, engine=engine).run(fill)[0] == [2, 3]
    for read in ("mean", "get_plain_text", "relu", "clone"):
        with pytest.raises(ValueError, match="too large for the ring"):
            mpcpack.simulate(lambda read=read: getattr(shared(0x6543_2171, 0), read)())


def test_memory_from_torch_empty_may_hold_an_ordinary_nan():
    def shared():
        return crypten.cryptensor(torch.empty(2).fill_(math.nan))

    def filled():
        crypten.nn.init.ones_(secret := shared())
        return secret

    assert mpcpack.simulate(filled).tolist() == [1, 1]
    with pytest.raises(ValueError, match="NaN"):
        mpcpack.simulate(lambda: shared().mean())


def test_a_placeholder_may_hold_anything(warm):
    def party():
        mine = torch.tensor(
            [1.0, 2.0] if crypten.communicator.get().get_rank() == 0 else [math.nan, 1e30]
        )
        return crypten.cryptensor(mine).get_plain_text().tolist()

    assert warm(2).run(party)[1] == [1, 2]


def test_every_party_refuses_nan_as_a_public_operand(warm):
    def party():
        with pytest.raises(NotImplementedError, match="NaN"):
            crypten.cryptensor(torch.zeros(2)) + torch.tensor([0, math.nan])

    warm(2).run(party)


def test_cryptens_engine_refuses_a_product_with_no_room(warm):
    def party():
        two, three = (crypten.cryptensor([value], precision=32) for value in (2.0, 3.0))
        for product in (lambda: two * three, two.square, lambda: two @ three):
            with pytest.raises(ValueError, match="32 and 32 fractional bits"):
                product()
        return ((two * 1.5 + two) * 3 * (two > 0)).get_plain_text().item()

    assert warm(2, engine="crypten").run(party)[0] == 15


@pytest.mark.parametrize("bits", [28, 30, 32])
def test_the_native_engine_has_room_for_it(warm, bits):
    def party():
        x, y = (crypten.cryptensor([value], precision=bits) for value in (25.0, 40.0))
        return [each.get_plain_text().item() for each in (x * y, x.square(), x @ y)]

    assert warm(2).run(party)[0] == [1000, 625, 1000]

"""Overflow on the native engine, on real parties."""

import crypten
import pytest
import torch

import mpcpack
from mpcpack.numerics.ranges.overflow import checking_overflow

C = crypten.cryptensor

OVERFLOWS = {
    "mul": lambda: C([1.0, 40_000]) * C([1.0, -40_000]),
    "square": lambda: C([40_000.0]).square(),
    "matmul": lambda: C(torch.full((1, 20), 1e4)) @ C(torch.full((20, 1), 1e4)),
    "whole factor": lambda: C([1e10]) * 100_000,
    "public divisor": lambda: C([1e10]) / 1e-5,
    "quotient": lambda: C([1e9]) / C([0.01]),
    "var": lambda: C([1e7, -1e7]).var(),
}


@pytest.fixture
def parties(warm):
    return warm(2, engine="native", provider="TTP", checks=True)


@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_overflow_is_named_before_its_result_is_seen(parties, name):
    def job():
        with checking_overflow(), pytest.raises(AssertionError) as raised:
            OVERFLOWS[name]().get_plain_text()
        return str(raised.value)

    for message in parties.run(job):
        assert f'"{name}": lambda' in message
        assert "valid range" in message


def test_an_overflow_that_is_never_opened_is_named_at_the_end(parties):
    def job():
        with pytest.raises(AssertionError, match=r"-1\.6e\+09"), checking_overflow():
            OVERFLOWS["mul"]()

    parties.run(job)


def test_what_fits_passes_at_its_usual_cost(parties):
    def work():
        x = C([30_000.0, 1.0])
        if mpcpack.current_party().rank == 0:
            x * 7  # needs no message, so one rank may do it alone
        return [(x * y).get_plain_text().tolist() for y in (x, C([1.0, 1e6]), 1e9)]

    def checked():
        with checking_overflow():
            return work()

    plain, cost = parties.run(work), parties.cost
    assert parties.run(checked) == plain
    assert (parties.cost.rounds, parties.cost.bytes) == (cost.rounds, cost.bytes)

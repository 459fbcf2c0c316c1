"""The check that every job has, on real parties and in a simulation."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import crypten
import pytest
import torch
from crypten.mpc import MPCTensor
from torch.nn import functional as F

import mpcpack
from mpcpack import RangeError
from mpcpack.numerics import checking_ranges
from mpcpack.runtime.options import parse_options
from mpcpack.runtime.processes.pool import Pool

C = crypten.cryptensor


def many(*values, size=20_000):
    """Enough elements to be sent as folds."""
    numbers = torch.ones(size, dtype=torch.float64)
    numbers[70 : 70 + len(values)] = torch.tensor(values, dtype=torch.float64)
    return C(numbers)


def layer(weight):
    linear = crypten.nn.Linear(128, 128, bias=False)
    linear.set_parameter("weight", torch.full((128, 128), weight))
    return linear.encrypt()


def squared_in_place(x):
    x *= x
    return x


def gradient_of(factor):
    x = C([1.0], requires_grad=True)
    (x * factor).sum().backward()
    return x.grad


FAULTS = {
    "add": (lambda: C(1e14) + C(1e14), 2e14),
    "sub": (lambda: -1e14 - C(1e14), -2e14),
    "sum": (lambda: C([1e13] * 20).sum(), 2e14),
    "cumsum": (lambda: C([1e14, 1e14, -1e14]).cumsum(0), 2e14),
    "mul": (lambda: C([1.0, 1e9]) * C([1.0, -1e9]), -1e18),
    "round": (lambda: C(2.0**30).square(), 2.0**60),
    "matmul": (lambda: C([[1e7] * 20]) @ C([[1e6]] * 20), 2e14),
    "conv": (lambda: C([[[1e7] * 4]]).conv1d(C([[[1e7] * 3]]), padding=1), 3e14),
    "whole factor": (lambda: C([1e10]) * 100_000, 1e15),
    "public divisor": (lambda: C([1e10]) / 1e-5, 1e15),
    "quotient": (lambda: C([1e13]) / C([0.125]), 8e13),
    "exp": (lambda: C([1.0, 40.0]).exp(), math.exp(40)),
    "var": (lambda: C([1e8, -1e8]).var(), 2e16),
    "operand": (lambda: C(1e14) * 0.001, 1e14),
    "less": (lambda: C(1e14) > C(-1e14), 2e14),
    "max": (lambda: C([1e14, -1e14]).max(), 2e14),
    "sort": (lambda: C([1e14, -1e14]).sort().values, 2e14),
    "gradient": (lambda: gradient_of(1e12), 1e12),
    "one of many": (lambda: many(1e9) * many(1e9), 1e18),
    "opposite": (lambda: many(1e9, -1e9) * many(1e9, 1e9), 1e18),
    "round of many": (lambda: many(2.0**30).square(), 2.0**60),
    "sum of many": (lambda: (many(size=2**16) * 2**32).sum(), 2.0**48),
    "in place": (lambda: squared_in_place(many(1e9)), 1e18),
    "layer": (lambda: layer(2.0**10)(C(torch.full((1, 128), 2.0**14))), 2.0**31),
    "log": (lambda: C([2.0, -1.0]).log(), -1),
    "sqrt": (lambda: C([-0.01]).sqrt(), -0.01),
    "index": (lambda: C([5.0, 6.0])[C(torch.tensor([2]))], 2),
    "scores": (lambda: crypten.nn.BCELoss()(C([2.5]), C([1.0])), 2.5),
    "label": (lambda: F.cross_entropy(C([[0.0, 1.0]]), C(torch.tensor([2]))), 2),
}


@pytest.fixture(scope="module")
def ranks():
    """They outlive their failures, which saves starting them for each."""
    with mpcpack.Parties(timeout=120) as parties:
        parties._pool.outlive_failures = True
        yield parties


def value_in(error):
    return float(str(error).split("value seen:")[1].split()[0])


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_line_and_value(ranks, name):
    compute, value = FAULTS[name]
    with pytest.raises(RangeError, match=r"at .*test_overflow\.py(.|\n)*remedy") as real:
        ranks.run(lambda: compute().get_plain_text())
    with pytest.raises(RangeError) as simulated:
        mpcpack.simulate(compute)
    for raised in (real, simulated):
        assert abs(value_in(raised.value)) == pytest.approx(abs(value), rel=2e-3)


def masked_attention():
    scores = C(torch.ones(100, 100)) + torch.full((100, 100), -math.inf).triu(1)
    return (scores + torch.finfo().min * torch.eye(100).flip(0).triu(1)).softmax(1)[0, :1]


def masked_by_raw_shares():
    mask = MPCTensor.from_shares(torch.randint(-(2**63), 2**63 - 1, (50,)), precision=16)
    return (mask * 3 + C(7.0) - mask - mask - mask)[:1]


def masked_by_assignment():
    x, mask = C([7.0] * 50), torch.randint(-(2**63), 2**63 - 1, (50,))
    x.share = mask
    return (x + x - x * 2)[:1]


def masked_in_place():
    x, mask = C([7.0] * 50), torch.randint(-(2**63), 2**63 - 1, (50,))
    x.share.add_(mask)
    x = x + x
    x.share.sub_(2 * mask)
    return x[:1]


def taken_by_one_rank():
    x = C([3.0])
    if mpcpack.current_party().rank == 0:
        x * 7
    return x * x


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: C([6e13]) + C([6e13]), 1.2e14),
        (lambda: (many(1e6, 1) * many(1, 1e9) * many(6e7))[70:71], 6e13),
        (lambda: squared_in_place(many(1e6))[70:71], 1e12),
        (lambda: C([[1e9, 1e9]]) @ C([[1e9], [-1e9]]), 0),
        (lambda: C([0.0]).sqrt() + C([-(2.0**-16)]).sqrt() + 1 / C([0.0]), 0),
        (lambda: C([0.0]).log(), -16 * math.log(2)),
        (lambda: C(torch.tensor([2**62]), precision=0) * 4, 0),
        (masked_attention, 1),
        (masked_by_raw_shares, 7),
        (masked_by_assignment, 0),
        (masked_in_place, 14),
        (lambda: C(2.0).sum(0) + C(torch.ones(0, 3)).sum(), 2),
        (taken_by_one_rank, 9),
    ],
)
def test_what_is_right_is_no_fault(ranks, compute, expected):
    for result in ranks.run(lambda: compute().get_plain_text()):
        assert result.item() == pytest.approx(expected, rel=1e-4, abs=1e-3)


def test_no_rank_sees_the_result_or_its_size_and_none_can_go_on(ranks, tmp_path):
    def job():
        product = C(123456789.0) * C(1e9)
        for attempt in (product.get_plain_text, lambda: crypten.save(product, tmp_path / "share")):
            try:
                attempt()
            except RangeError as error:
                with open(tmp_path / f"told {mpcpack.current_party().rank}", "a") as file:
                    print(error, file=file)

    with pytest.raises(RangeError, match=r"1\.23457e\+17"):
        ranks.run(job)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["told 0", "told 1"]
    for path in tmp_path.iterdir():
        assert len(path.read_text().splitlines()) == 2
        assert not any(map(str.isdigit, path.read_text()))


@pytest.mark.parametrize("size", [1, 20_000])
def test_the_first_fault_is_named_even_if_nothing_is_opened(ranks, size):
    def job():
        x = C(torch.full((size,), 1e9))
        (x * x).sum().log()
        C(-1.0).log()

    with pytest.raises(RangeError, match="mul at"):
        ranks.run(job)


def test_a_rank_does_not_wait_for_ever_for_one_that_waits_for_it(ranks, tmp_path):
    def job():
        x = many(1e9) * many(1e9)
        while mpcpack.current_party().rank == 1 and not (tmp_path / "sent").exists():
            time.sleep(0.02)
        x[0].get_plain_text(dst=1)
        (tmp_path / "sent").touch()

    with pytest.raises(RangeError, match=r"1e\+18"):
        ranks.run(job)


def test_ranks_that_are_out_of_step_are_not_said_to_overflow(ranks):
    def job():
        secrets = C([1.0] * 50), C([2.0] * 50)
        return (secrets[mpcpack.current_party().rank] * 1000).get_plain_text()

    with pytest.raises(mpcpack.DesyncError):
        ranks.run(job)


def test_checking_changes_no_share_and_no_message_and_can_be_turned_off():
    def job(value):
        x = (many(value) * many(value)).relu()
        return x.get_plain_text(), x.share

    pool, seen = Pool(), []
    for off in ({}, {"check_overflow": False}, {"checks": False}):
        options = parse_options(3, {"seed": 1, "record": True, **off})
        if off:
            pool.run(job, (1e9,), {}, options)
        outcome = pool.run(job, (1e6,), {}, options)
        shares = [share.tolist() for _, share in outcome.results]
        seen.append((shares, outcome.cost.bytes, [*map(len, outcome.transcript)]))
    pool.close()
    assert seen[0] == seen[1] == seen[2]


def test_between_hosts_only_an_opened_value_is_checked(free_port, tmp_path):
    def job():
        with pytest.raises(RuntimeError, match="refused between hosts"), checking_ranges():
            pass
        C(1e14) + C(1e14)
        with pytest.raises(RangeError, match=r"test_overflow\.py.*rehearse on one machine"):
            (C(5e13) + C(5e13)).get_plain_text()
        return (C(3e13) + C(3e13)).get_plain_text().item()

    (secret := tmp_path / "secret").write_text("ab" * 32)
    secret.chmod(0o600)
    join = partial(mpcpack.run_party, job, secret=secret, timeout=120)
    with ThreadPoolExecutor() as hosts:
        results = hosts.map(lambda rank: join(rank, 2, "127.0.0.1", free_port), range(2))
        assert list(results) == [6e13, 6e13]


def test_a_simulation_wraps_around_if_asked_to():
    wrapped = mpcpack.simulate(lambda x: x + x, torch.tensor(2.0**46), check_overflow=False)
    assert wrapped == -(2.0**47)

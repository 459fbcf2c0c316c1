"""Ranks may spell one index or operand differently, but not use different ones."""

import itertools

import crypten
import numpy as np
import pytest
import torch

from mpcpack import current_party
from mpcpack.wire.checks.digests import digest, operand_digest, plain_index

PLAIN = torch.arange(12.0).view(3, 4)
HALVES = torch.tensor([0.5, 1, -2, 3])
SPELLINGS = {
    "last": (lambda x, i: x[i], 2, -1),
    "slices": (lambda x, i: x[i], np.s_[:, :2], np.s_[..., 0:-2]),
    "whole rows": (lambda x, i: x[i], np.s_[1, :], torch.tensor(1)),
    "list": (lambda x, i: x[i], [0, -1], torch.tensor([0, 2], dtype=torch.int32)),
    "assigned": (lambda x, i: x.__setitem__(i, x[0]) or x, 2, -1),
    "dim": (lambda x, dim: x.sum(dim) + x.cumsum(dim=dim).sum(), 1, -1),
    "dims": (lambda x, dim: x.transpose(0, dim), 1, -1),
    "added": (lambda x, y: x + y, torch.ones(4), torch.ones(4, dtype=torch.int64)),
    "factor": (lambda x, y: x * y, HALVES, HALVES.double()),
    "integers": (lambda x, y: x * y, torch.tensor([2]), torch.tensor([2], dtype=torch.int32)),
    "zero": (lambda x, y: x * y + y, 0.0, -0.0),
    "zeros": (lambda x, y: x * y + y, torch.zeros(4), -torch.zeros(4).double()),
    "half zeros": (lambda x, y: x + y, torch.zeros(4).half(), -torch.zeros(4).half()),
    "scalar": (lambda x, y: x * y, 0.5, torch.tensor(0.5)),
    "divisor": (lambda x, y: x / y, torch.tensor([2.0]), torch.tensor([2.0]).double()),
}


@pytest.mark.parametrize("case", SPELLINGS)
def test_two_spellings_of_one_value_raise_no_alarm(warm, case):
    fn, *values = SPELLINGS[case]

    def job():
        return fn(crypten.cryptensor(PLAIN), values[current_party().rank]).get_plain_text()

    expected = fn(PLAIN.clone(), values[0])
    torch.testing.assert_close(warm().run(job)[1], expected, atol=1e-3, rtol=0, check_dtype=False)


def test_indices_with_one_digest_select_the_same_elements():
    x = torch.arange(8).view(2, 2, 2)
    items = [0, 1, -1, True, None, ..., slice(None), slice(1, None), [0, 1], [-1, 0], [True, False]]
    items += [torch.tensor([1, 0]), torch.eye(2).bool(), range(2)]
    selected = {}
    for count in range(4):
        for index in itertools.product(items, repeat=count):
            try:
                part = x[index].tolist()
            except IndexError:
                continue
            assert selected.setdefault(digest(plain_index(index, x.shape)), part) == part, index


@pytest.mark.parametrize(
    ("op", "one", "other"),
    [
        ("mul", torch.tensor([2]), torch.tensor([2.0])),
        ("mul", 2, torch.tensor(2)),
        ("mul", 2, np.int64(2)),
        ("div", torch.tensor([0.375]), torch.tensor([0.375]).double()),
        ("add", torch.tensor([1e5]).double(), torch.tensor([1e5]).double() + 1e-3),
        ("xor", torch.tensor([2**62]), torch.tensor([2**62 + 1])),
    ],
)
def test_operands_that_crypten_treats_differently_stay_apart(op, one, other):
    assert operand_digest(op, one) != operand_digest(op, other)

"""The default engine's dealer, given requests that rank 0 may send and ones that it must not."""

import random

import numpy as np
import pytest
import torch

from mpcpack import pack_values
from mpcpack.protocols.with_dealer import service as dealer
from mpcpack.protocols.with_dealer import tuple_requests as dealer_requests
from mpcpack.protocols.with_dealer.tuple_requests import read_request

SOUND = [
    ("square", ((2, 3),), {}),
    ("wraps", (torch.Size([]),), {}),
    ("B2A", ((0, 4),), {}),
    ("binary", ((2, 1, 3), (4, 1)), {}),
    ("additive", ((5, 1), (3,), "mul"), {}),
    ("additive", ((3,), (3,), "matmul"), {}),
    ("additive", ((3,), (2, 3, 4), "matmul"), {}),
    ("additive", ((5, 1, 2, 3), (6, 3, 4), "matmul"), {}),
    ("additive", ((2, 4, 9), (6, 2, 3), "conv1d"), {"groups": 2, "padding": 1}),
    ("additive", ((2, 3, 8, 8), (4, 3, 3, 3), "conv2d"), {"stride": (2, 1)}),
    ("additive", ((1, 3, 4, 4), (3, 2, 3, 3), "conv_transpose2d", None, 2), {}),
]
JUNK = [None, True, -1, 0, 1, 7, 2**40, 2**70, 0.5, "", "same", "matmul", "load", "__init__"]
JUNK += [(), (2**40,), (300, 300), (1,) * 100, [3], {}, {"out": 1}, {1: 2}, b"x", torch.ones(2)]


class RankZero:
    """A mailbox with one request in it."""

    def __init__(self, request):
        self._requests, self.answers = [b"", request], []

    def receive(self, peer, lane, size):
        return lane, np.frombuffer(self._requests.pop(), np.uint8)

    def send(self, peer, header, parts):
        self.answers.append((header[1:], len(parts[0])))

    def settle(self, peer):
        pass


def answer_to(request):
    mailbox = RankZero(request)
    dealer.serve_requests(mailbox, [bytes([rank]) * 32 for rank in range(2)])
    return mailbox.answers[0]


@pytest.mark.parametrize(("function", "args", "kwargs"), SOUND)
def test_rank_0_knows_the_size_of_the_answer(function, args, kwargs):
    request = pack_values((function, "cpu", args, kwargs))
    shape, size = answer_to(request)
    assert (shape != b"!", size) == (True, read_request(request).answer_bytes)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        (((2**31,), (1,), "mul"), {}),
        (((2**20, 1), (1, 2**20), "matmul"), {}),
        (((1, 1, 1, 1), (1, 1, 1, 1), "conv2d"), {"padding": 2**20}),
    ],
)
def test_a_request_for_too_much_is_refused(args, kwargs):
    with pytest.raises(ValueError, match="at most 1,073,741,824 values"):
        answer_to(pack_values(("additive", "cpu", args, kwargs)))


def test_fuzzed_requests_are_refused_or_get_an_answer_of_the_expected_size(monkeypatch):
    monkeypatch.setattr(dealer_requests, "MOST_ELEMENTS", 10_000)
    chance, outcomes = random.Random(0), set()

    def mutated(value):
        if isinstance(value, dict) and chance.random() < 0.8:
            name = chance.choice([*value, "padding", "dilation", "stride", "out"])
            return {**value, name: mutated(value.get(name))}
        if isinstance(value, tuple) and value and chance.random() < 0.9:
            at = chance.randrange(len(value))
            new = (mutated(value[at]),) * chance.choice([0, 1, 1, 1, 1, 2])
            return (*value[:at], *new, *value[at + 1 :])
        return chance.choice(JUNK)

    for _ in range(1500):
        function, args, kwargs = chance.choice(SOUND)
        request = bytearray(pack_values(mutated((function, "cpu", args, kwargs))))
        if chance.random() < 0.1:
            request[chance.randrange(len(request))] = chance.randrange(256)
        try:
            expected = read_request(bytes(request)).answer_bytes
        except ValueError:
            outcomes.add("refused")
            continue
        shape, size = answer_to(bytes(request))
        outcomes.add("failed" if shape == b"!" else "answered")
        assert size <= 1000 if shape == b"!" else size == expected <= 80_000
    read_request.cache_clear()
    assert outcomes == {"refused", "failed", "answered"}

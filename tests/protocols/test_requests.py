"""The dealer, given requests that rank 0 must not send."""

import json
import random

import pytest

from mpcpack.protocols.with_dealer import dealer, service, tuples  # noqa: F401  (the recipes)

SOUND = [
    ["truncation", 5, [16]],
    ["comparison", 70, 2, True, 1],
    ["harmonics", 9, 3],
    ["product", "matmul", [2, 3], [3, 4], {}, 16],
    ["product", "gram", [4, 2, 3], None, {}, 0],
    ["product", "conv2d", [1, 2, 5, 5], [3, 2, 3, 3], {"stride": [2, 1]}, 16],
    ["product", "matmul", [2, 3], [3, 4], {}, 16, 1, [1, [3, 4], [1, 3]]],
    ["widening", 5],
    ["wide_triples", [2, 1], [3], 16],
    ["wide_product", "matmul", [[2, 3], [3, 4]], {}, 28],
    ["wide_product", "matmul", [[2, 3]], {}, 16, 1, [3, [3, 4], [1, 3]]],
    ["tuple", "square", [[2, 3]], {}],
    ["tuple", "wraps", [[]], {}],
    ["tuple", "B2A", [[1, 4]], {}],
    ["tuple", "binary", [[2, 1, 3], [4, 1]], {}],
    ["tuple", "additive", [[3], [3], "matmul"], {}],
    ["tuple", "additive", [[2, 4, 9], [6, 2, 3], "conv1d"], {"groups": 2, "padding": 1}],
    ["keep", 2, 12, 32],
    ["forget", 1],
]
JUNK = [
    None,
    True,
    -1,
    0,
    1,
    7,
    64,
    2**31,
    2**70,
    0.5,
    "",
    "matmul",
    "load",
    "__init__",
    "forget",
    [],
    {},
]
JUNK += [[2**20, 2**20], [1] * 100, [[[[[1]]]]], {"out": 1}, [3], ["a"]]


def answer(*requests):
    server = dealer.Dealer([bytes(16), bytes([1] * 16)])
    for request in (
        ["keep", 1, 12, 0],
        ["keep", 3, 12, 16],
    ):  # what later requests refer to
        list(server.deal(request))
    read = dealer.read_requests(json.dumps(requests).encode())
    return sum(part.nbytes for request in read for part in server.deal(request))


def mutated(value, chance):
    if chance.random() < 0.15:
        return chance.choice(JUNK)
    return [mutated(item, chance) for item in value] if isinstance(value, list) else value


def test_sound_requests_are_answered():
    assert [answer(request) > 0 for request in SOUND] == [True] * (len(SOUND) - 1) + [False]


def test_rank_0_knows_the_size_of_a_tuple():
    for request in (each for each in SOUND if each[0] == "tuple"):
        assert answer(request) == 8 * tuples._answer_shape(*request[1:]).numel()


@pytest.mark.parametrize(
    "asked",
    [
        ["tuple", "additive", [[2**20, 1], [1, 2**20], "matmul"], {}],
        ["tuple", "additive", [[1, 1, 1, 1], [1, 1, 1, 1], "conv2d"], {"padding": 2**20}],
        ["wide_triples", [2**20, 1], [2**20], 16],
    ],
)
def test_a_request_for_too_much_is_refused(asked):
    with pytest.raises(ValueError, match="at most 1,073,741,824 values"):
        answer(asked)


def test_a_damaged_request_is_answered_briefly_or_refused_by_name():
    chance, refused = random.Random(0), 0
    for _ in range(1500):
        try:
            assert answer(mutated(chance.choice(SOUND), chance)) < 2**25
        except ValueError as error:
            refused += 1
            assert "dealer" in str(error)
    assert 500 < refused < 1200


@pytest.mark.parametrize("body", [b"", b"\xff", b"{}", b"[[]]", b"[" * 60_000])
def test_what_is_no_list_of_requests_is_refused(body):
    with pytest.raises(ValueError, match="dealer"):
        dealer.read_requests(body)

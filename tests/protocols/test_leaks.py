"""Whatever a party is sent must be uniformly random, and must stop being so without any one mask.

Every element of a run holds the same secret, so a message gives thousands of samples of its view.
"""

import itertools

import crypten
import numpy as np
import pytest
import torch

import mpcpack
from mpcpack.protocols import powers, public_factors, statistics
from mpcpack.protocols.with_dealer import comparison, kept, products, waves
from mpcpack.protocols.with_dealer.dealer import Dealer
from mpcpack.protocols.with_dealer.party import MaskHolder
from mpcpack.protocols.with_dealer.wide import multiply_matrices
from mpcpack.testing import assert_no_leak

SAMPLES = 512
SIGMAS = 6.5  # a uniform bit strays so far once in 10^10 times


def kept_weight(party, x, y, wide=False):
    whole = kept.Weights()._open(party, y.ravel(), 16 * wide)
    view = products.View(whole.number, (y.size, 1, 1), (1, 1, 1))
    difference = whole.difference.at(view) if wide else view.of(whole.difference)
    operands = x.reshape(view.size), y.reshape(view.size), 16, "matmul"
    known = products.Opened(1, view, difference)
    multiply = multiply_matrices if wide else products.multiply
    return [multiply(party, *operands, {}, known) for _ in range(2)]


PROTOCOLS = {
    "truncation": lambda party, x, _: products.truncations(party, x, 5, 16),
    "ring product": products.multiply,
    "product": lambda party, x, y: products.multiply(party, x, y, 16),
    "square": lambda party, x, _: products.multiply(party, x, x, 16),
    "kept weight": kept_weight,
    "wide product": lambda party, x, y: party.multiply(x, y, 16, wide=True),
    "wide square": lambda party, x, _: party.multiply(x, x, 40, wide=True),
    "wide matrices": lambda party, x, y: party.multiply(
        x[:, None], y[..., None], 16, "matmul", wide=True
    ),
    "wide gram": lambda party, x, _: party.multiply(*[x[:, None]] * 2, 62, "gram", wide=True),
    "wide kept weight": lambda party, x, y: kept_weight(party, x, y, wide=True),
    "public factor": lambda party, x, _: public_factors.scale(
        party, x, np.array([0.3]), np.ones(1)
    ),
    "comparison": lambda party, x, y: comparison.below(party, x, (0, 7), y, times_x=True),
    "series": lambda party, x, _: waves.series(party, "sigmoid", x, 16, 16),
}
COMPOSED = {
    "piecewise": lambda party, x, _: powers.piecewise(party, x, 16, "gelu", 0, None, 0),
    "exp": lambda party, x, _: powers.exp(party, x, 16),
    "log": lambda party, x, _: powers.log(party, x, 16, 16),
    "sqrt": lambda party, x, _: powers.sqrt(party, x, 16),
    "divide": lambda party, x, y: powers.divide(party, x, y, 16, 16, 16),
    "argmax": lambda party, x, _: statistics.tournament(party, x, True),
    "softmax": lambda party, x, _: statistics.softmax(party, x, 16),
    "mean square": lambda party, x, _: statistics.mean_square(party, x, 16, 3),
    "unit rms": lambda party, x, _: statistics.unit_rms(party, x, 16, 1e-5),
}


def is_uniform(words):
    bits = np.unpackbits(words.reshape(-1, 1).view(np.uint8), axis=1)
    by_place = np.abs(2.0 * bits.sum(0) - len(bits)).max() / len(bits) ** 0.5
    overall = abs(2.0 * bits.sum() - bits.size) / bits.size**0.5
    # A gate's inputs, and the bits for several bounds, can lean in ways that cancel overall.
    lanes = bits.reshape(*words.shape, -1).mean(-1).reshape(len(words), -1)
    by_lane = np.abs(2 * lanes.mean(0) - 1).max() * (bits.shape[1] * len(words)) ** 0.5
    return max(by_place, overall, by_lane) < SIGMAS


def shows_something(run):
    """Also if two openings have one mask, which their difference would cancel."""
    pairs = (pair for pair in itertools.pairwise(run.opened) if pair[0].shape == pair[1].shape)
    mixed = [mix(*pair) for pair in pairs for mix in (np.add, np.subtract, np.bitwise_xor)]
    return not all(map(is_uniform, [*run.opened, *run.received, *run.dealt, *mixed]))


def run(among, name, **options):
    x, y = (np.full((SAMPLES, 3), value) for value in (3 << 15, 5 << 14))
    return among(3, (PROTOCOLS | COMPOSED)[name], x, y, **options)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_each_mask_is_needed(among, name):
    masks = run(among, name).masks
    assert masks
    for mask in range(1, masks + 1):
        assert shows_something(run(among, name, unmasked=mask)), f"mask {mask} of {masks}"


@pytest.mark.parametrize("name", PROTOCOLS | COMPOSED)
def test_the_view_is_random_unless_the_dealer_leaves_out_its_masks(among, name, monkeypatch):
    assert not shows_something(run(among, name))
    monkeypatch.setattr(Dealer, "others", lambda self, shape, _=None: np.zeros(shape, np.int64))
    assert not all(map(is_uniform, run(among, name).dealt))


def test_a_mask_that_is_used_twice_is_noticed(among, monkeypatch):
    monkeypatch.setattr(MaskHolder, "random", lambda self, shape: party_mask(self.rank, shape))

    def party_mask(rank, shape):
        return np.random.default_rng(rank).integers(-(2**63), 2**63, shape)

    assert shows_something(run(among, "ring product"))


def program(secret, masked=True):
    random = MaskHolder.random
    MaskHolder.random = random if masked else lambda party, shape: 0 * random(party, shape)
    try:
        x = crypten.cryptensor(secret, src=1)
        (x * x).relu()
    finally:
        MaskHolder.random = random


@pytest.mark.slow
def test_real_parties_see_nothing_of_a_secret_even_in_the_dealers_messages():
    options = {"owner": 1, "engine": "native", "provider": "TTP", "runs": 48}
    secrets = torch.tensor([0.0, -3.0]), torch.tensor([7.0, 2.0])
    assert_no_leak(program, *secrets, **options)
    with pytest.raises(AssertionError, match="rank 0"):
        assert_no_leak(lambda secret: program(secret, masked=False), *secrets, **options)


@pytest.mark.parametrize("engine", ["crypten", "native"])
def test_the_dealers_messages_are_in_the_transcript(engine):
    with mpcpack.Parties(2, engine=engine, provider="TTP", record=True) as parties:
        parties.run(lambda: crypten.cryptensor(torch.ones(3)).square() is None)
        from_dealer = [[each for each in view if each.source == 2] for view in parties.transcript]
    assert [event.op for event in from_dealer[0]] == ["dealer"]
    assert not from_dealer[1]

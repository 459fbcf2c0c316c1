import crypten
import pytest
import torch
from scipy import stats

import mpcpack
from mpcpack.models.sampling import next_tokens
from mpcpack.testing import assert_no_leak

DRAWS = 600
LOGITS = torch.randn(23, generator=torch.Generator().manual_seed(0)) - 90  # as low as GPT-2's


def assert_drawn_from(tokens, probabilities):
    assert not tokens.double().frac().any()
    counts = torch.bincount(tokens.long(), minlength=len(probabilities))
    possible = probabilities > 0
    assert not counts[~possible].any()
    expected = probabilities[possible].double()
    expected *= len(tokens) / expected.sum()
    assert stats.chisquare(counts[possible], expected).pvalue > 1e-4


def torchs_probabilities(temperature, top_k):
    lowest = LOGITS.sort(descending=True).values[:top_k][-1]
    return (LOGITS / temperature).masked_fill(lowest > LOGITS, -torch.inf).softmax(0)


def draw(logits, temperature, top_k):
    return next_tokens(crypten.cryptensor(logits), temperature, top_k).get_plain_text()


@pytest.mark.parametrize(("temperature", "top_k"), [(1.5, None), (0.7, 4), (2, 15), (2, 100)])
def test_tokens_follow_torchs_distribution(temperature, top_k, warm):
    logits, expected = LOGITS.expand(DRAWS, -1).clone(), torchs_probabilities(temperature, top_k)
    assert_drawn_from(next_tokens(logits, temperature, top_k), expected)
    parties = warm(2, engine="native", provider="TTP", seed=0, transport="shm")
    assert_drawn_from(parties.run(draw, logits, temperature, top_k)[0], expected)


@pytest.mark.parametrize(("temperature", "top_k"), [(0, None), (0, 5), (1e-9, None), (3, 1)])
@pytest.mark.parametrize("engine", ["crypten", "native"])
def test_the_coldest_settings_are_greedy(temperature, top_k, engine):
    tokens = mpcpack.simulate(next_tokens, LOGITS.expand(20, -1), temperature, top_k, engine=engine)
    assert tokens.tolist() == [LOGITS.argmax()] * 20


@pytest.mark.slow
def test_tokens_below_the_resolution_keep_their_share():
    """Each of these has a probability of under half a unit, and together they have a fifth."""
    logits = torch.full((300, 40_000), -12.0).index_fill(1, torch.tensor(7), 0)
    tokens = torch.cat(
        [
            mpcpack.simulate(next_tokens, part, 1, None, seed=seed)
            for seed, part in enumerate(logits.split(30))
        ]
    )
    likeliest = logits[0].softmax(0)[7]
    assert_drawn_from(tokens != 7, torch.stack([likeliest, 1 - likeliest]))


@pytest.mark.slow
@pytest.mark.parametrize(("temperature", "top_k"), [(0, None), (1, None), (1, 2)])
@pytest.mark.parametrize("engine", ["crypten", "native"])
def test_no_party_sees_which_token_was_picked(temperature, top_k, engine):
    def pick(logits):
        next_tokens(crypten.cryptensor(logits, src=0), temperature, top_k)

    first = 20 * torch.eye(8)[:1]
    assert_no_leak(pick, first, first.flip(1), runs=32, engine=engine, transport="shm")

"""`simulate`, `compare` and `recommend` on the native engine."""

from functools import partial

import crypten
import pytest
import torch

import mpcpack
from mpcpack.testing import assert_matches_plaintext

LARGE = torch.tensor([200.0, 30_000.0])


@pytest.fixture
def parties(warm):
    return warm(2, engine="native", provider="TTP", checks=True)


def root(x):
    return x.sqrt()


def test_a_simulation_takes_the_engine_of_its_job_unless_it_is_given_one(parties):
    def job():
        simulate = partial(mpcpack.simulate, root, LARGE)
        return (
            simulate(),
            simulate(engine="crypten"),
            root(crypten.cryptensor(LARGE)).get_plain_text(),
        )

    inherited, chosen, afterwards = parties.run(job)[0]
    assert inherited.allclose(LARGE.sqrt())
    assert afterwards.allclose(LARGE.sqrt())
    assert chosen.equal(mpcpack.simulate(root, LARGE, engine="crypten"))
    assert not chosen.allclose(LARGE.sqrt(), rtol=0.5)


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match="engine"):
        mpcpack.simulate(root, LARGE, engine="spu")


def test_what_the_native_engine_gets_right_has_no_finding(parties):
    def program(x):
        return (x * x).sqrt() / x.sum(), x * 1e-6, (x / 123456.7).softmax(0), x.var()

    result = mpcpack.compare(program, LARGE, parties=parties)
    assert (result.findings, result.truncation_probability) == ([], 0)


def test_no_error_is_allowed_for_an_approximation(parties):
    def two_percent_off(x):
        return x.sqrt() * (1.02 if crypten.is_encrypted_tensor(x) else 1)

    with pytest.raises(AssertionError, match="does not match"):
        assert_matches_plaintext(two_percent_off, LARGE, parties=parties)


@pytest.mark.parametrize(
    ("program", "operation"),
    [
        (lambda x: (x * 400) * (x * 400), "mul"),
        (lambda x: (x * 1e8) / (x * 0 + 0.01), "div"),
        (lambda x: (x * 1e4).var(), "var"),
    ],
)
def test_an_overflow_is_found_and_fewer_bits_are_recommended(parties, program, operation):
    result = mpcpack.compare(program, LARGE, parties=parties)
    assert [(each.kind, each.operation) for each in result.findings] == [("overflow", operation)]
    if operation == "mul":
        assert result.recommend(rtol=1e-3).config == {"encoder.precision_bits": 14}


def test_more_bits_are_recommended_for_small_values(parties):
    def program(x):
        return (x * 1e-3).exp().log() / 1e-3

    advice = mpcpack.compare(program, torch.tensor([1.0, 3.0]), parties=parties).recommend(1e-3)
    assert 20 < advice.config["encoder.precision_bits"] <= 28
    assert_matches_plaintext(
        program, torch.tensor([1.0, 3.0]), parties=parties, config=advice.config, atol=1e-3
    )


def test_a_rounding_that_is_magnified_is_named(parties):
    [finding] = mpcpack.compare(
        lambda x: (x.sqrt() - 1.4142) * 1e4, LARGE / 100, parties=parties
    ).findings
    assert (finding.origin.operation, finding.operation) == ("sqrt", "mul")

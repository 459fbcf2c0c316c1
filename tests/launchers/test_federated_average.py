import runpy
from pathlib import Path

import pytest

LAUNCHER = Path(__file__).parents[2] / "launchers" / "federated_average.py"


@pytest.fixture(scope="module")
def federate():
    return runpy.run_path(str(LAUNCHER))["federate"]


def test_with_little_noise_the_private_average_is_as_good_as_the_plain_one(federate, warm):
    outcome = federate(warm(3), epsilon=1e6, seed=0)
    assert outcome.plain_accuracy > 0.93
    assert outcome.accuracy == pytest.approx(outcome.plain_accuracy, abs=0.02)
    assert min(outcome.upload_bytes) > 300_000  # a ciphertext


def test_a_small_epsilon_drowns_the_model(federate, warm):
    assert federate(warm(3), epsilon=0.01, seed=0).accuracy < 0.85

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import crypten
import pytest
import torch

from mpcpack.testing import assert_matches_plaintext

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def check(warm):
    return partial(assert_matches_plaintext, parties=warm(engine="crypten"))


def test_passes_in_silence_and_returns_the_comparison(capsys):
    result = assert_matches_plaintext(lambda x: x.softmax(1), X, world_size=3)
    assert result.plain.equal(X.softmax(1))
    assert capsys.readouterr().out == ""


def test_a_mismatch_carries_the_diagnosis(check):
    with pytest.raises(AssertionError) as raised:
        check(lambda x: x.log(), torch.tensor([1.0, 300.0]))
    for part in ["output[1] is", "5.70378 in plaintext", "log at test_plaintext.py", "remedy"]:
        assert part in str(raised.value)


def test_a_tolerance_that_is_too_tight_gets_a_recommendation(check):
    with pytest.raises(AssertionError, match=r"config=\{'encoder.precision_bits': \d+\} meets"):
        check(lambda x: x * x, X, atol=1e-5)


def test_a_loose_tolerance_accepts_an_inaccurate_approximation(check):
    assert check(lambda x: x.exp(), torch.tensor([10.0]), rtol=0.25).findings


def test_the_default_tolerance_follows_the_precision(check):
    def off_by_a_little(x):
        return x + (0 if torch.is_tensor(x) else 0.002)

    check(lambda x: x * x, X, config={"encoder.precision_bits": 8})
    check(off_by_a_little, X)
    with pytest.raises(AssertionError, match="does not match"):
        check(off_by_a_little, X, config={"encoder.precision_bits": 22})


def test_a_run_that_would_often_fail_in_truncation_never_passes(check):
    with pytest.raises(AssertionError, match="truncation fails with probability"):
        check(lambda x: x * x, torch.tensor([1e4]))


def test_a_plain_nan_matches_nothing(check):
    with pytest.raises(AssertionError, match="nan in plaintext"):
        check(lambda x: x.log(), torch.tensor([-1.0]), atol=1e30)


def test_finds_a_wrong_gradient_behind_a_right_result(check):
    x = torch.tensor([300.0])
    config = {"functions.exp_iterations": 9}
    check(lambda x: x.log(), x, config=config)
    with pytest.raises(AssertionError, match=r"gradient of input(.|\n)*div at"):
        check(lambda x: x.log() * 1000, x, config=config, gradients=True)


@pytest.mark.parametrize("library", [torch.nn, crypten.nn])
def test_checks_the_gradients_of_a_models_parameters(check, library):
    model = library.Sequential(library.Linear(6, 3), library.Softmax(1))
    gradients = check(model, X, gradients=True).gradients
    assert set(gradients) == {"input[0]", "0.weight", "0.bias"}
    assert gradients["0.weight"].plain.abs().max() > 0.02
    assert all(parameter.grad is None for parameter in model.parameters())


def test_gradients_need_a_differentiable_result(check):
    with pytest.raises(ValueError, match="no gradients to check"):
        check(lambda x: x.get_plain_text(), X, gradients=True)


def test_a_function_that_encrypts_nothing_does_not_pass(check):
    with pytest.raises(AssertionError, match="Nothing was encrypted"):
        check(lambda values: values[0] * values[1], [1e5, 1e5])


@dataclass(frozen=True)
class Record:
    values: object


@pytest.mark.parametrize("record", [Record, SimpleNamespace])
def test_tensors_inside_records_are_encrypted_and_compared(check, record):
    def fn(given):
        return record(values=given.values.exp())

    assert torch.allclose(check(fn, record(values=X)).encrypted.values, X.exp(), rtol=0.06)
    with pytest.raises(AssertionError, match=r"output\.values\[0\] is"):
        check(fn, record(values=torch.tensor([10.0])))


def test_a_reference_checks_code_that_works_on_shares(warm):
    def halved(x):
        return crypten.mpc.MPCTensor.from_shares(x.share, precision=17)

    assert_matches_plaintext(halved, X, reference=lambda x: x / 2, parties=warm())
    with pytest.raises(AssertionError, match="does not match"):
        assert_matches_plaintext(halved, X, reference=torch.clone, parties=warm())


def test_a_dict_input_keeps_its_kind(check):
    check(lambda terms: terms["x"] + terms["absent"], defaultdict(float, x=X))

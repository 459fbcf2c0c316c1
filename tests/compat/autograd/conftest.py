"""Runs one function on secrets and on torch's tensors, and compares values and gradients."""

from functools import partial

import crypten
import pytest
import torch

import mpcpack


def _tensors(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def _weighted_sum(results):
    """A plain sum would hide a misplaced gradient."""
    terms = [
        (each * torch.linspace(-1, 2, each.nelement() + 1)[1:].view(each.shape)).sum()
        for each in results
        if each.requires_grad
    ]
    return sum(terms[1:], terms[0])


def _evaluate(function, inputs, reveal):
    results = _tensors(function(*inputs))
    _weighted_sum(results).backward()
    gradients = [torch.zeros(x.shape) if x.grad is None else reveal(x.grad) for x in inputs]
    return [*map(reveal, results), *gradients]


def _on_secrets(cases):
    outcomes = {}
    for name, (function, data) in cases.items():
        inputs = [crypten.cryptensor(values, requires_grad=True) for values in data]
        try:
            outcomes[name] = _evaluate(function, inputs, lambda secret: secret.get_plain_text())
        except Exception as error:
            outcomes[name] = repr(error)
    return outcomes


@pytest.fixture(params=[None, pytest.param(2, marks=pytest.mark.slow)], ids=["simulated", "real"])
def size(request):
    """The world size for a sweep."""
    return request.param


@pytest.fixture
def differences_from_torch(warm):
    """Takes {name: (function, inputs) or (function, inputs, torch's function)}.

    With a `world_size` of None the parties are simulated, which is several times quicker.
    """

    def differences(cases, tolerance=0.01, world_size=2, **options):
        run = partial(_on_secrets, {name: case[:2] for name, case in cases.items()})
        if world_size is None:
            outcomes = mpcpack.simulate(run, **options)
        else:
            outcomes = warm(world_size, **options).run(run)[0]
        found = {}
        for name, (function, data, *reference) in cases.items():
            inputs = [values.clone().requires_grad_() for values in data]
            expected = _evaluate([*reference, function][0], inputs, torch.detach)
            try:
                assert not isinstance(outcomes[name], str), outcomes[name]
                torch.testing.assert_close(
                    outcomes[name], expected, atol=tolerance, rtol=tolerance, check_dtype=False
                )
            except AssertionError as error:
                found[name] = " ".join(str(error).split())
        return found

    return differences

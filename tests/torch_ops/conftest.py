"""Runs functions on torch's tensors and on secrets, all in one job, and compares the two."""

import crypten
import pytest
import torch
from torch.utils._pytree import tree_leaves


def _evaluate(function, inputs, reveal):
    """The results, then the gradients of an uneven sum of them."""
    results = tree_leaves(function(*inputs))
    terms = [
        (each * torch.linspace(-1, 2, each.numel() + 1)[1:].view(each.shape)).sum()
        for each in results
        if each.requires_grad
    ]
    if terms:
        sum(terms[1:], terms[0]).backward()
    gradients = [torch.zeros(x.shape) if x.grad is None else x.grad for x in inputs]
    return [reveal(each).double() for each in results + gradients]


def _opened(value):
    return value.get_plain_text() if crypten.is_encrypted_tensor(value) else value.detach()


def _on_secrets(cases, gradients):
    outcomes = {}
    for name, (function, *data) in cases.items():
        inputs = [
            crypten.cryptensor(x, requires_grad=gradients and x.is_floating_point()) for x in data
        ]
        try:
            outcomes[name] = _evaluate(function, inputs, _opened)
        except Exception as error:
            outcomes[name] = repr(error)
    return outcomes


@pytest.fixture
def parties(warm):
    return warm(2, engine="native", transport="shm", seed=0)


@pytest.fixture(params=["native", pytest.param("crypten", marks=pytest.mark.slow)])
def either_engine(request, warm, parties):
    return parties if request.param == "native" else warm(2, engine="crypten", seed=0)


@pytest.fixture
def differences(parties):
    """Takes {name: (function, *inputs)}, and says which cases differ from torch, and how."""

    def find(cases, *, on=parties, gradients=True, atol=2e-3, rtol=0.01):
        outcomes, found = on.run(_on_secrets, cases, gradients)[0], {}
        for name, (function, *data) in cases.items():
            inputs = [x.clone().requires_grad_(gradients and x.is_floating_point()) for x in data]
            expected = _evaluate(function, inputs, _opened)
            try:
                assert not isinstance(outcomes[name], str), outcomes[name]
                torch.testing.assert_close(outcomes[name], expected, atol=atol, rtol=rtol)
            except AssertionError as error:
                found[name] = " ".join(str(error).split())
        return found

    return find

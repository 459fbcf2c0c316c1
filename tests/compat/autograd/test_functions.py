"""Gradient functions of a program's own, and gradients that plain autograd would lose."""

import crypten
import pytest
import torch
from crypten.gradients import AutogradFunction, register_function
from crypten.mpc import MPCTensor

import mpcpack

X = torch.tensor([1.0, -2.0])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * -ctx.factor, None


class Product(torch.autograd.Function):
    @staticmethod
    def forward(a, b):
        return a * b

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return 2 * grad * b, 3 * grad * a if ctx.needs_input_grad[1] else None


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1, x - 1


def test_a_torch_function_gets_its_own_backward(differences_from_torch):
    cases = {
        "reversed": (lambda x: Reversed.apply(x, 3.0), [X]),
        "product": (Product.apply, [X, torch.tensor(0.5)]),
        "public": (lambda x: Product.apply(x, X), [X]),
    }
    assert differences_from_torch(cases, world_size=None) == {}
    with pytest.raises(NotImplementedError, match="Pair"):
        mpcpack.simulate(lambda: Pair.apply(crypten.cryptensor(X, requires_grad=True)))


def test_a_registered_function_serves_a_method_of_its_name(warm):
    def party():
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(crypten.gradients.FUNCTION_REGISTRY, "twice", None)
            del crypten.gradients.FUNCTION_REGISTRY["twice"]

            @register_function("twice")
            class Twice(AutogradFunction):
                forward = staticmethod(lambda ctx, x: x.twice())
                backward = staticmethod(lambda ctx, grad: grad * 2)

            patch.setattr(MPCTensor, "twice", lambda x: x.from_shares(x.share * 2), raising=False)
            x = crypten.cryptensor(X, requires_grad=True)
            x.twice().sum().backward()
        return x.grad.get_plain_text().tolist()

    assert warm(2).run(party)[0] == [2, 2]


def test_a_backward_that_reaches_only_plain_parameters_is_an_error():
    def party():
        scores = torch.nn.Linear(2, 2)(crypten.cryptensor(X))
        (scores.relu()[0] - 1).square().mean().backward()

    with pytest.raises(RuntimeError, match=r"mpcpack\.encrypt_module"):
        mpcpack.simulate(party)


def test_gradients_from_a_millionth_to_ten_billion_keep_their_digits(warm):
    sizes = torch.logspace(-6, 10, 9, dtype=torch.float64)

    def party():
        x = crypten.cryptensor(torch.zeros(9), requires_grad=True)
        (x.tanh() * sizes).sum().backward()
        return x.grad.get_plain_text()

    torch.testing.assert_close(warm(2).run(party)[0], sizes.float(), atol=0, rtol=0.01)


@pytest.mark.parametrize("engine", ["native", "crypten"])
def test_the_norm_of_a_scalar_has_a_gradient(differences_from_torch, engine):
    cases = {"no axes": (lambda x: x.norm(dim=()), [torch.tensor(-2.0)])}
    assert differences_from_torch(cases, 0.05, None, engine=engine) == {}

"""Writes in place, grad modes, and the shape of the graph."""

import copy
import io
import unittest

import crypten
import pytest
import torch

X = torch.tensor([[1.0, 2.0, 3.0], [-1.0, 0.5, 2.0]])


def zeros(like, *shape):
    return torch.zeros(shape) if torch.is_tensor(like) else crypten.cryptensor(torch.zeros(shape))


def overwrites_an_element(x):
    y = x * 1
    before = y * 2
    y[0, 1] = 0
    return y, before


def fills_a_blank(x):
    out = zeros(x, 3, 3)
    out[0] = x[1] * 2
    out[1:, :2] = x[0, :2]
    out[torch.tensor([2]), torch.tensor([2])] = x.sum()
    return out


def accumulates(x):
    total = zeros(x, 3)
    for row in x:
        total += row * row
    total /= 2
    return total


def adds_a_residual(x):
    y = x.relu() * 1
    y += y * 3
    y -= x
    return y.mul_(x)


def writes_through_views(x):
    out = zeros(x, 3, 2)
    earlier = out.t()[0]
    out[0][1] = x[0, 0]
    out.view(-1)[2:4] += x[1, :2]
    out[:, 0].add_(x[0])
    return out, earlier


def writes_to_the_root_of_a_view(x):
    y = x * 2
    row = y[1]
    y *= 3
    y[1, 0] = x[0, 0]
    return row


def copies(x):
    y, z = zeros(x, 2, 3), x * 2
    y.copy_(x[0])
    z.copy_(y.detach())
    return y, z + x


def updates_a_slice(x):
    y = x.clone()
    y[0] += y[1]
    y[:, 1] *= 3
    return y


def changes_what_no_gradient_needs(x):
    y, shift = x * 1, zeros(x, 3)
    z = y * 2 + shift
    shift += 1
    y += 1
    return z, y


def reuses_an_index(x):
    index = torch.tensor([0])
    first = x[index.clone() if torch.is_tensor(x) else index]
    index += 1
    return first, x[index] * 2


def stops_under_torchs_no_grad(x):
    with torch.no_grad():
        constant = x * 2 + x[0] + x.expand(2, 2, 3).sum(0)
    return constant * x


def starts_again_from_a_detached_value(x):
    leaf = (x * 2).detach()
    leaf.requires_grad = True
    (leaf * leaf).sum().backward()
    return leaf.grad * x


def goes_backward_twice(x):
    shared = x.pow(2).pow(3)
    shared.sum().backward(retain_graph=True)
    return shared


def reuses_a_view(x):
    row = x.t()[0]
    (row * row).sum().backward()
    return row


def is_deep(x):
    y = x
    for _ in range(1500):
        y = y.t()
    return y


PROGRAMS = [
    overwrites_an_element,
    fills_a_blank,
    accumulates,
    adds_a_residual,
    writes_through_views,
    writes_to_the_root_of_a_view,
    copies,
    updates_a_slice,
    changes_what_no_gradient_needs,
    reuses_an_index,
    stops_under_torchs_no_grad,
    starts_again_from_a_detached_value,
    goes_backward_twice,
    reuses_a_view,
    is_deep,
]


@pytest.mark.parametrize(
    ("world_size", "options"),
    [(2, {}), (None, {"engine": "crypten"}), pytest.param(3, {}, marks=pytest.mark.slow)],
)
def test_programs_have_torchs_gradients(differences_from_torch, world_size, options):
    cases = {program.__name__: (program, [X / 2]) for program in PROGRAMS}
    assert differences_from_torch(cases, world_size=world_size, **options) == {}


def test_backward_refuses_what_it_cannot_get_right(warm):
    def party():
        x, c = crypten.cryptensor(X, requires_grad=True), crypten.cryptensor(X)
        saved_output, saved_operand, public = x.exp(), x * c, x * (mask := torch.ones(3))
        saved_output[0] = 0
        c[1].mul_(2)
        mask += 1
        for result in (saved_output, saved_operand, public):
            with pytest.raises(RuntimeError, match="modified by an in-place operation"):
                result.sum().backward()
        hidden = x * x
        hidden.sum().backward()
        with pytest.raises(RuntimeError, match=r"a second time.*retain_graph=True"):
            hidden.mean().backward()
        with unittest.TestCase().assertLogs("mpcpack", "WARNING") as logged:
            c.sum().backward()
        assert "does not require grad" in logged.output[0]
        with pytest.raises(RuntimeError, match=r"shape \[3\] for a tensor of shape \[2, 3\]"):
            (x * 2).backward(torch.ones(3))
        with pytest.raises(RuntimeError, match="leaf that requires grad"):
            x += 1
        return c.get_plain_text()

    assert warm(2).run(party)[0].equal(X * torch.tensor([[1], [2]]))


def test_a_write_to_a_leaf_or_a_parameter_only_sets_its_values(warm):
    def party():
        w = crypten.cryptensor(X, requires_grad=True)
        w[0] = 0
        w[1] += 1
        w.set(w * 2)
        with torch.no_grad():
            w -= 1
        (w * w).sum().backward()
        frozen = crypten.nn.Linear(3, 2).encrypt().eval()
        frozen.weight.copy_(w)
        return w.grad.get_plain_text(), frozen.weight.requires_grad

    gradient, follows = warm(2).run(party)[0]
    assert gradient.tolist() == [[-2, -2, -2], [-2, 4, 10]]
    assert not follows


def test_gradients_share_no_memory(warm):
    def party():
        x, given = crypten.cryptensor(X, requires_grad=True), crypten.cryptensor(X)
        for _ in range(2):
            x.reshape(2, 3).backward(given)
        return x.grad.get_plain_text(), given.get_plain_text()

    torch.testing.assert_close(warm(2).run(party)[0], (2 * X, X))


def test_cryptens_enable_grad_records_under_torchs_no_grad(warm):
    def party():
        x = crypten.cryptensor(X, requires_grad=True)
        with torch.no_grad(), crypten.enable_grad():
            return (x * 2).requires_grad

    assert warm(2).run(party)[0]


def test_a_view_with_a_history_is_saved_and_copied_without_it(warm):
    def party():
        x = crypten.cryptensor(X, requires_grad=True)
        row, file = x[1], io.BytesIO()
        torch.save([x, row], file)
        file.seek(0)
        return [each.get_plain_text() for each in (crypten.load(file)[1], copy.deepcopy(row))]

    torch.testing.assert_close(warm(2).run(party)[0], [X[1], X[1]])


def test_a_program_may_still_register_its_own_expand(warm):
    def party():
        class Doubling(crypten.gradients.AutogradFunction):
            forward = staticmethod(lambda ctx, x, *sizes: x.expand(*sizes))
            backward = staticmethod(lambda ctx, grad: grad * 2)

        crypten.gradients.register_function("expand")(Doubling)
        try:
            x = crypten.cryptensor(X, requires_grad=True)
            x.expand(2, 3).sum().backward()
        finally:
            del crypten.gradients.FUNCTION_REGISTRY["expand"]
        return x.grad.get_plain_text()

    assert warm(2).run(party)[0].eq(2).all()

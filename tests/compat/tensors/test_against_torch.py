"""Values and gradients that plain CrypTen gets wrong without an error."""

from operator import methodcaller

import crypten
import pytest
import torch
from torch.nn import functional

CUBE = torch.randn(3, 3, 3, generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(1, 2, 5, 6, generator=torch.Generator().manual_seed(1))


def weighted_sum(result):
    return (result * torch.linspace(-1, 2, result.nelement()).view(result.shape)).sum()


def check_with_gradient(parties, encrypted, plain, data=CUBE):
    def party():
        x = crypten.cryptensor(data, requires_grad=True)
        recorded = encrypted(x)
        weighted_sum(recorded).backward()
        results = encrypted(x.detach()), recorded, x.grad
        return [result.get_plain_text() for result in results]

    x = data.clone().requires_grad_()
    expected = plain(x)
    weighted_sum(expected).backward()
    torch.testing.assert_close(
        parties.run(party)[0], [expected, expected, x.grad], atol=0.02, rtol=0.02
    )


@pytest.mark.parametrize(
    "call",
    [
        methodcaller("var"),
        methodcaller("var", False),
        methodcaller("var", dim=1),
        methodcaller("var", axis=-1, keepdims=True),
        methodcaller("var", 1, False),
        methodcaller("var", 1, unbiased=True, keepdim=True),
        methodcaller("var", 0, correction=0),
        methodcaller("sum", axis=1),
        methodcaller("mean", axis=0, keepdims=True),
        methodcaller("norm", dim=1),
        methodcaller("norm", p=2, dim=-1),
        methodcaller("norm", p=float("inf"), dim=1),
        methodcaller("norm", p=2, dim=(0, 2)),
        methodcaller("sum", (0, -1)),
        methodcaller("mean", (0, 2)),
        methodcaller("mean", [1, 2], keepdim=True),
        methodcaller("take", torch.tensor([[1, 1], [-1, 26]])),
        methodcaller("narrow", 1, -2, 2),
        methodcaller("narrow", -1, 1, 1),
        methodcaller("permute", (-1, 0, 1)),
        methodcaller("permute", 1, 2, 0),
    ],
    ids=repr,
)
def test_options_are_read_as_torch_reads_them(warm, call):
    check_with_gradient(warm(2, engine="crypten"), call, call)


def test_the_gradient_of_a_fractional_power(warm):
    check_with_gradient(
        warm(2, engine="crypten"), lambda x: x.pos_pow(1.5), lambda x: x**1.5, CUBE.abs() + 0.5
    )


def test_cosine_similarity_along_the_last_dimension(warm):
    first, second = CUBE[:2, :2, :2]
    check_with_gradient(
        warm(2, engine="crypten"),
        lambda x: x.cosine_similarity(crypten.cryptensor(second), dim=-1),
        lambda x: functional.cosine_similarity(x, second, dim=-1),
        first,
    )


def test_a_view_takes_a_transposed_gradient(warm):
    def turned(x):
        return x.view(9, 3).t()

    check_with_gradient(warm(2, engine="crypten"), turned, turned, CUBE.flatten())


def test_a_correction_that_crypten_lacks_is_not_ignored(warm):
    def party():
        return crypten.cryptensor(CUBE).var(0, correction=0.5).get_plain_text()

    expected = CUBE.var(0, correction=0.5)
    torch.testing.assert_close(
        warm(2, engine="crypten").run(party)[0], expected, atol=0.01, rtol=0.01
    )


def test_batchnorm_still_normalizes_by_the_biased_variance(warm):
    def encrypted(x):
        weight, bias = (crypten.cryptensor(torch.full((3,), value)) for value in (1.0, 0.0))
        return x.batchnorm(weight, bias, training=True)

    def plain(x):
        return functional.batch_norm(x, None, None, training=True)

    check_with_gradient(warm(2, engine="crypten"), encrypted, plain, CUBE[0])


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("comparison", ["gt", "ge", "lt", "le", "eq", "ne"])
def test_a_comparison_has_no_gradient(warm, world_size, comparison):
    def masked(x):
        return x * getattr(x, comparison)(1.0)

    check_with_gradient(
        warm(world_size, engine="crypten"), masked, masked, torch.tensor([1.0, -2.0, 3.0])
    )


def test_where_sends_each_gradient_to_the_chosen_side(warm):
    check_with_gradient(
        warm(2, engine="crypten"),
        lambda x: x.where(x > 0, x * 0.25),
        lambda x: functional.leaky_relu(x, 0.25),
    )


def test_argmax_has_no_gradient(warm):
    check_with_gradient(
        warm(3, engine="crypten"),
        lambda x: x * x.argmax(),
        lambda x: x * (x == x.max()),
    )


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("max_pool2d", 3, {"stride": 1, "padding": (1, 0)}),
        ("max_pool2d", (3, 2), {"stride": (2, 1), "padding": (0, 1)}),
        ("max_pool2d", 2, {"padding": (1, 0), "ceil_mode": True}),
        ("max_pool2d", (2, 3), {"stride": 2, "padding": (0, 1), "dilation": (2, 1)}),
        ("adaptive_avg_pool2d", (None, 2), {}),
        ("adaptive_max_pool2d", (None, 3), {}),
        ("adaptive_avg_pool2d", 1, {}),
    ],
)
def test_pooling_keeps_height_and_width_apart(warm, name, size, options):
    def party():
        return getattr(crypten.cryptensor(IMAGES), name)(size, **options).get_plain_text()

    expected = getattr(functional, name)(IMAGES, size, **options)
    torch.testing.assert_close(warm(2, engine="crypten").run(party)[0], expected, atol=1e-3, rtol=0)


def test_average_pooling_follows_ceil_mode(warm):
    check_with_gradient(
        warm(2, engine="crypten"),
        lambda x: x.avg_pool2d(2, ceil_mode=True),
        lambda x: functional.avg_pool2d(x, 2, ceil_mode=True),
        IMAGES,
    )

"""Python's own integers are the reference for the kernels, and torch's for the layouts."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mpcpack.compat.fast import kernels, products

quick = settings(derandomize=True, database=None, deadline=None, max_examples=40)

# The ends of the ring, and the values whose limbs are largest in either direction.
LARGEST_LIMBS = -(2**21) - 2**43 + 2**63
EXTREMES = [-(2**63), 2**63 - 1, -1, 0, 1, LARGEST_LIMBS, 2**21 - 1 + (2**21 - 1 << 22), 2**32]
elements = st.sampled_from(EXTREMES) | st.integers(-(2**63), 2**63 - 1)


@pytest.fixture(scope="module", params=["limbs", "native", "amx"])
def kernel(request):
    if request.param == "limbs":
        return kernels.with_limbs
    pytest.importorskip(
        "mpcpack.compat.fast._native", reason="built only where there is a compiler"
    )
    return kernels.native_kernel(amx=request.param == "amx")  # without the unit, the same again


def exact_product(left, right):
    product = left.numpy().astype(object) @ right.numpy().astype(object)
    return ((product + 2**63) % 2**64 - 2**63).tolist()


def ring_tensor(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-(2**63), 2**63 - 1, shape, generator=generator)


@quick
@given(
    pool=st.lists(elements, min_size=1, max_size=5),
    m=st.integers(1, 9),
    k=st.sampled_from([1, 7, 127, 128, 129, 300]),
    n=st.sampled_from([1, 5, 31, 32, 33, 70]),
)
def test_kernels_are_exact_at_extreme_values(kernel, pool, m, k, n):
    pick = np.random.default_rng(m).choice
    left, right = (torch.from_numpy(pick(np.array(pool), size)) for size in ((m, k), (n, k)))
    assert kernel(left, right.t()).tolist() == exact_product(left, right.t())


def test_kernels_take_every_layout_and_shape(kernel):
    layouts = (
        ring_tensor,
        lambda rows, columns: ring_tensor(columns, rows).t(),
        lambda rows, columns: ring_tensor(rows, 2 * columns)[:, ::2],
        lambda rows, columns: ring_tensor(1, columns).expand(rows, -1),
    )
    shapes = itertools.product([1, 12, 13], [1, 130, 393], [1, 11, 33, 393])
    for (m, k, n), layout in itertools.product(shapes, layouts):
        left, right = layout(m, k), layout(k, n)
        assert torch.equal(kernel(left, right), left @ right), (m, k, n, right.stride())


@pytest.mark.parametrize("shape", [(16, 64, 16), (17, 65, 15), (256, 512, 32), (273, 577, 17)])
def test_kernels_are_exact_at_the_edges_of_their_blocks(kernel, shape):
    left = ring_tensor(*shape[:2])
    for right in ring_tensor(*shape[1:]), ring_tensor(*shape[:0:-1]).t():
        assert torch.equal(kernel(left, right), left @ right)


@pytest.mark.parametrize("k", [2047, 2048, 2049, 4097, 100_001])
def test_kernels_are_exact_over_long_inner_dimensions(kernel, k):
    # Equal terms of one sign make the largest sums, and odd limbs need their last bit.
    rows = [LARGEST_LIMBS, LARGEST_LIMBS + 1 + 2**22, 2**63 - 1, -1]
    left = torch.cat([torch.tensor(rows).view(-1, 1).expand(-1, k), ring_tensor(1, k)])
    assert kernel(left, left.t()).tolist() == exact_product(left, left.t())


def assert_matches_torch(op, left, right, **options):
    """Sends the product to a kernel however small it is. Torch's errors must be ours too."""
    used = []

    def counting_kernel(left, right):
        used.append(True)
        return kernels.with_limbs(left, right)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "MIN_MULTIPLICATIONS", 0)
        patch.setattr(kernels, "choose", lambda *_: counting_kernel)
        try:
            expected = getattr(torch, op)(left, right, **options)
        except RuntimeError:
            for function in products.product, products.product_size:
                with pytest.raises(RuntimeError):
                    function(op, left, right, **options)
            return
        assert products.product_size(op, left, right, **options) == expected.shape
        assert not used
        assert torch.equal(products.product(op, left, right, **options), expected)
        assert used or expected.numel() == 0


@quick
@given(
    batches=st.tuples(*[st.lists(st.integers(1, 3), max_size=2)] * 2),
    sides=st.tuples(*[st.integers(1, 4)] * 3),
    mismatch=st.sampled_from([0, 0, 0, 1]),
)
def test_batched_matmul_broadcasts_as_torch_does(batches, sides, mismatch):
    m, k, n = sides
    left, right = ring_tensor(*batches[0], m, k), ring_tensor(*batches[1], n, k + mismatch)
    assert_matches_torch("matmul", left, right.transpose(-1, -2))


@pytest.mark.parametrize("op", ["conv1d", "conv2d"])
@quick
@given(data=st.data())
def test_convolutions_match_torch_with_every_option(op, data):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * int(op[-2])))

    def option(low, high):
        return per_axis(low, high) if data.draw(st.booleans()) else per_axis(low, high)[0]

    batch, groups, inputs, outputs = data.draw(st.tuples(*[st.integers(1, 3)] * 4))
    options = {"stride": option(1, 3), "padding": option(0, 2), "dilation": option(1, 2)}
    images = ring_tensor(batch, groups * inputs, *per_axis(2, 7))
    weights = ring_tensor(groups * outputs, inputs, *per_axis(1, 3))
    assert_matches_torch(op, images, weights, groups=groups, **options)


def test_a_kernel_that_disagrees_with_torch_is_never_chosen(monkeypatch):
    monkeypatch.setattr(kernels, "challengers", {lambda left, right: left: 1})
    for thin in (False, True):
        assert kernels._faster_than_torch.__wrapped__(1, thin) == []

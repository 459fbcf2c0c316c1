import inspect
import os
from contextlib import nullcontext

import crypten
import crypten.communicator as comm
import numpy as np
import pytest
import torch
from scipy.stats import fisher_exact

import mpcpack
from mpcpack.testing import assert_no_leak, public_output
from mpcpack.testing.evidence import _uneven_splits

A, B = torch.tensor([1.0, -2.0, 3.0]), torch.tensor([40.0, 2.0, -7.0])
QUICK = {"transport": "shm", "runs": 64, "timeout": 60}


def private_mask(shape, bits=64):
    drawn = torch.frombuffer(bytearray(os.urandom(8 * shape.numel())), dtype=torch.int64)
    return (drawn >> (64 - bits)).view(shape)


def sends_plaintext(secret):
    comm.get().broadcast(secret, 0)  # leaks


def sends_an_object(secret):
    comm.get().broadcast_obj(secret.tolist(), 0)  # leaks


def opens_an_intermediate(secret):
    x = crypten.cryptensor(secret)
    (x * x).get_plain_text()  # leaks


def masks_with_too_few_bits(secret):
    comm.get().broadcast(secret.long() + private_mask(secret.shape, bits=5), 0)  # leaks


def masks_with_faint_noise(secret):
    comm.get().broadcast(secret + private_mask(secret.shape, bits=20) / 2**16, 0)  # leaks


def reuses_a_mask(secret):
    mask = private_mask(secret.shape)
    comm.get().broadcast(secret.long() + mask, 0)
    comm.get().broadcast(3 * secret.long() + mask, 0)  # leaks


def reuses_a_pad(secret):
    mask = private_mask(secret.shape)
    comm.get().broadcast(secret.long() ^ mask, 0)
    comm.get().broadcast(mask, 0)  # leaks


def masks_all_elements_alike(secret):
    comm.get().broadcast(secret.long() + private_mask(torch.Size([1])), 0)  # leaks


def hands_over_its_share(secret):
    x = crypten.cryptensor(secret)
    comm.get().broadcast(x.share.clone(), 0)  # leaks


def hands_over_a_derived_share(secret):
    y = crypten.cryptensor(secret).square()
    if comm.get().get_rank() == 0:
        comm.get().send_obj({"share": y.share}, 1)
    else:
        comm.get().recv_obj(0)  # leaks


def hands_over_a_passing_share(secret):
    comm.get().broadcast(crypten.cryptensor(secret).sum().share.clone(), 0)  # leaks


def sends_more_for_larger_secrets(secret):
    comm.get().broadcast_obj(bytes(int(secret[0])), 0)  # leaks


def leaking_line(fn):
    lines, first = inspect.getsourcelines(fn)
    return first + next(number for number, line in enumerate(lines) if "# leaks" in line)


@pytest.mark.parametrize(
    "protocol",
    [
        sends_plaintext,
        sends_an_object,
        opens_an_intermediate,
        masks_with_too_few_bits,
        masks_with_faint_noise,
        reuses_a_mask,
        reuses_a_pad,
        masks_all_elements_alike,
        hands_over_its_share,
        hands_over_a_derived_share,
        hands_over_a_passing_share,
        sends_more_for_larger_secrets,
    ],
)
def test_a_leak_is_named_by_party_and_line(protocol):
    with pytest.raises(AssertionError, match="rank 1 can tell") as caught:
        assert_no_leak(protocol, A, B, **QUICK)
    assert f"test_leaks.py:{leaking_line(protocol)} " in str(caught.value)


def test_a_leak_to_one_of_three_parties_names_that_party():
    def gathers_shares(secret):
        comm.get().gather(crypten.cryptensor(secret, src=1).share, 2)

    with pytest.raises(AssertionError, match="rank 2 can tell"):
        assert_no_leak(gathers_shares, A, B, owner=1, world_size=3, **QUICK)


def test_multiply_compare_and_softmax_pass():
    def protocol(secret):
        x = crypten.cryptensor(secret)
        return x * x, x > 0, x.softmax(0)

    assert_no_leak(protocol, A, B, **{**QUICK, "runs": 32})


def test_a_product_of_three_parties_with_a_dealer_passes():
    def protocol(secret):
        x = crypten.cryptensor(secret, src=2)
        return x * x

    assert_no_leak(protocol, A, B, owner=2, world_size=3, provider="TTP", **QUICK)


@mpcpack.dealt
def dealt_mask(random, shape):
    return random(shape)


@pytest.mark.parametrize("reuses", [False, True])
def test_a_dealt_mask_hides_one_value_only(reuses):
    def protocol(secret):
        x, mask = crypten.cryptensor(secret), dealt_mask(secret.shape)
        comm.get().all_reduce(x.share - mask)
        comm.get().all_reduce(3 * x.share - (mask if reuses else dealt_mask(secret.shape)))

    with pytest.raises(AssertionError, match="share a mask") if reuses else nullcontext():
        assert_no_leak(protocol, A, B, **{**QUICK, "runs": 32})


@pytest.mark.slow
def test_two_parties_without_a_dealer_leak_only_what_they_open():
    def product(secret):
        return crypten.cryptensor(secret).square()

    options = {**QUICK, "runs": 32, "provider": "2PC"}
    assert_no_leak(product, A, B, **options)
    with pytest.raises(AssertionError, match="rank 1 can tell"):
        assert_no_leak(opens_an_intermediate, A, B, **options)


def test_a_declared_output_and_a_full_mask_pass():
    def protocol(secret):
        comm.get().broadcast(secret.long() + private_mask(secret.shape), 0)
        total = crypten.cryptensor(secret).sum()
        with public_output():
            total.get_plain_text()

    assert_no_leak(protocol, A, B, **QUICK)


def test_the_significance_table_agrees_with_scipy():
    runs, level = 12, 1e-3
    expected = [
        [fisher_exact([[a, runs - a], [b, runs - b]]).pvalue <= level for b in range(runs + 1)]
        for a in range(runs + 1)
    ]
    assert np.any(expected)
    np.testing.assert_array_equal(_uneven_splits(runs, level), expected)


@pytest.mark.parametrize(
    ("secrets", "options", "message"),
    [
        ((A, A.clone()), {}, "equal"),
        ((A, torch.ones(2)), {}, "one shape"),
        ((A, B), {"owner": 2}, "owner"),
        ((A, B), {"world_size": 1}, "2 parties"),
        ((A, B), {"runs": 5}, "runs"),
    ],
)
def test_a_check_that_could_show_nothing_is_refused(secrets, options, message):
    with pytest.raises(ValueError, match=message):
        assert_no_leak(sends_plaintext, *secrets, **options)

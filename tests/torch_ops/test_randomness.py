import crypten
import pytest
import torch

import mpcpack


@pytest.mark.parametrize(
    ("std", "bits", "secret_std"),
    [(25, 16, False), (5**9, 16, False), (25, 28, False), (25, 16, True)],
)
def test_the_last_digits_of_a_noisy_value_say_nothing_of_it(std, bits, secret_std):
    def noisy():
        count = crypten.cryptensor(torch.full((5000,), 73), precision=bits)
        deviation = crypten.cryptensor(float(std)) if secret_std else float(std)
        return torch.normal(count, deviation).reveal() - (73 << bits)

    units = mpcpack.simulate(noisy)
    for modulus in (25, 16):  # the grids of the deviation and of a coarser scale
        counts = torch.bincount(units % modulus, minlength=modulus)
        expected = len(units) / modulus
        assert ((counts - expected) ** 2 / expected).sum() < 60  # chi-squared; p is under 1e-4
    noise = units.double() / 2**bits / std
    assert abs(noise.mean()) < 0.06
    assert abs(noise.std() - 1) < 0.04

import warnings

import crypten
import torch
from crypten.config import cfg

X = torch.arange(6.0).view(2, 3)


def test_take_and_torch_cat_work_without_torchs_warnings(warm):
    def party():
        x = crypten.cryptensor(X)
        torch.set_warn_always(True)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                results = x.take(torch.tensor([2, 0]), 1), torch.cat([x, x], 1)
        finally:
            torch.set_warn_always(False)
        return [result.get_plain_text() for result in results]

    torch.testing.assert_close(
        warm(2, engine="crypten").run(party)[0], [X[:, [2, 0]], torch.cat([X, X], 1)]
    )


def test_whole_powers_agree_with_torch(warm):
    base, exponents = torch.tensor([2.0, -1.5]), [*range(12), 5.0, -5]

    def party():
        return [crypten.cryptensor(base).pow(p).get_plain_text() for p in exponents]

    expected = [base.pow(p) for p in exponents]
    torch.testing.assert_close(
        warm(2, engine="crypten").run(party)[0], expected, atol=1e-3, rtol=1e-3
    )


def test_cat_of_plain_tensors_honours_dim():
    assert crypten.cat([X, X], dim=1).shape == (2, 6)


def test_a_sum_broadcast_by_a_public_tensor_can_be_written_to(warm):
    def party():
        total = crypten.cryptensor(torch.tensor([1.0])) + X
        total[0, 0] = 9
        total += 1
        return total.get_plain_text().tolist()

    assert warm(2, engine="crypten").run(party) == [[[10, 3, 4], [5, 6, 7]]] * 2


def test_validation_mode_leaves_plain_attributes_alone(warm):
    def party():
        x = crypten.cryptensor(X)
        with cfg.temp_override({"debug.validation_mode": True}):
            return list(x.shape), x.requires_grad

    assert warm(2, engine="crypten").run(party)[0] == ([2, 3], False)

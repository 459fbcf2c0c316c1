"""Exact in, exact out."""

import io

import crypten
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import mpcpack

C = crypten.cryptensor
IDS = [20000001, 40123456789]
UNIT = 2.0**-16


@pytest.fixture(params=["native", "crypten"])
def opened(request, warm):
    def run(party, rank=0):
        parties = warm(2, engine=request.param)
        return parties.run(lambda: [x.get_plain_text() for x in party()])[rank]

    return run


def test_integers_open_exactly(opened):
    def party():
        given = torch.tensor(IDS), IDS, np.array(IDS), torch.tensor(IDS[:1], dtype=torch.int32)
        return [*(C(each) + 1 for each in given), C(IDS[1:]) == C([IDS[1] + 1]), C(IDS[1]).sum()]

    following = torch.tensor(IDS) + 1
    expected = [*[following] * 3, following[:1], torch.tensor([0]), torch.tensor(IDS[1])]
    torch.testing.assert_close(opened(party), expected, atol=0, rtol=0)


def test_doubles_open_to_a_unit(opened):
    price = torch.tensor([7654321.09], dtype=torch.float64)

    def party():
        return [C(price), C(price.numpy()), C(price.tolist()), C([1.0]) * 0 + C(price)]

    torch.testing.assert_close(opened(party), [price] * 4, atol=UNIT / 2, rtol=0)


def test_a_saved_secret_keeps_its_dtype(opened):
    def party():
        secrets = C(IDS), C([7654321.25]), C(torch.ones(2, 1).double())[0]
        crypten.save(secrets, file := io.BytesIO())
        return crypten.load(io.BytesIO(file.getvalue()))

    expected = [
        torch.tensor(IDS),
        torch.tensor([7654321.0]).double() + 0.25,
        torch.ones(1).double(),
    ]
    torch.testing.assert_close(opened(party), expected, atol=0, rtol=0)


def test_float32_and_small_python_floats_open_as_float32(opened):
    def party():
        return [C(187654321.25) - C(187654321.0), C([1000.1]), C(torch.tensor(2.0**30)) + 0.5]

    expected = [torch.tensor(0.25), torch.tensor([1000.1]), torch.tensor(2.0**30)]
    torch.testing.assert_close(opened(party), expected)


def test_encoding_rounds_to_the_nearest_unit(opened):
    values = torch.rand(400_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    [total] = opened(lambda: [C(values).sum()])
    assert abs(total - values.sum()) < 0.02  # seven deviations of 400,000 roundings


def test_secrets_stand_where_torch_wants_another_dtype(opened):
    scores, labels = torch.tensor([[0.5, -1.0], [2.0, 1.0]]), torch.tensor([1, 0])

    def party():
        whole, real, x = C(labels), C(labels.float()), C(scores)
        return [
            *(whole.mean(), torch.std(whole), F.linear(whole, x), F.mse_loss(whole, labels + 0.5)),
            *(F.linear(x.double(), x).float(), F.cross_entropy(x, real), x[real]),
            torch.where(whole, x, 0),
        ]

    real = labels.float()
    expected = [
        *(real.mean(), real.std(), F.linear(real, scores), torch.tensor(0.25)),
        *(F.linear(scores, scores), F.cross_entropy(scores, labels), scores[labels]),
        torch.where(labels > 0, scores, 0),
    ]
    torch.testing.assert_close(opened(party), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("value", "placeholder"),
    [(torch.tensor([7, 2]), torch.zeros(2)), (torch.tensor([7.25, 2.0]), torch.tensor([0, 0]))],
)
def test_a_placeholder_of_another_dtype_changes_no_result(opened, value, placeholder):
    def results(x):
        return [x, x * x, x.long() * x, x // 2 + x, torch.zeros_like(x) + x, x.float() / 4]

    def party():
        return results(C(value if mpcpack.current_party().rank == 1 else placeholder, src=1))

    torch.testing.assert_close(opened(party), results(value), check_dtype=False, atol=1e-3, rtol=0)


def test_a_sum_that_starts_from_an_integer_takes_on_fractions(opened):
    def party():
        total, parts = C(0), C([0, 0])
        total += C(0.25)
        parts[1] = 0.5
        return [total, parts]

    torch.testing.assert_close(opened(party), [torch.tensor(0.25), torch.tensor([0, 0.5])])


def test_what_cannot_be_encrypted_says_what_to_pass():
    pandas = pytest.importorskip("pandas")
    with pytest.raises(ValueError, match=r"torch\.zeros\(shape\)"):
        mpcpack.simulate(lambda: C(None, src=1))
    with pytest.raises(TypeError, match=r"DataFrame.*to_numpy"):
        mpcpack.simulate(lambda: C(pandas.DataFrame({"age": [1]})))

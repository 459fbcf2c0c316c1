"""Each expression runs on torch tensors and on CrypTensors of several precisions."""

import crypten
import numpy as np
import pytest
import torch

X = torch.tensor([[2.5, -1.25], [0.75, 3.0]])
Y = torch.tensor([[2.0, -1.25], [-4.5, 0.5]])
INDEX = torch.tensor([[1, 0], [0, 1]])
PRECISIONS = [(20, 16), (16, 20), (12, 16), (12, 20), (16, 16)]

# Each leaves its answer in `result`. `lib` is torch or crypten, and `bit` a comparison's result.
CASES = {
    "products": "result = x * y, x @ y, y.flatten().dot(x.flatten())",
    "convolution": "result = conv2d(x.view(1, 1, 2, 2), y.view(1, 1, 2, 2))",
    "sums": "result = x + y, x - y, y - x",
    "sums leave a view's base alone": "result = x + y[0], y + x[1], x + bit[0], x, y, bit",
    "comparisons": "result = x > y, x <= 0, x == y, x != y, x.sign(), x.relu(), x.abs()",
    "comparison of bits": "result = bit == 1, bit > 0.5, bit != bit",
    "max": "result = x.max(), y.min(1)[0]",
    "joins": "result = lib.cat([x, y]), lib.stack([y, x]), lib.cat([bit, x], 1)",
    "assignment": "x[0] = y[1]; y[1] = 0.75; result = x, y",
    "assignment to bits": "ones = bit * 1; ones[0] = 1; bit[1] = x[0]; result = ones, bit",
    "assignment of bits": "x[0] = bit[1]; bit[0] = 0.5; result = x, bit",
    "in place": "x *= y; y += x; result = x, y",
    "in place on a slice": "x[0] += y[0]; y[1].mul_(x[1]); bit[0] += 0.25; result = x, y, bit",
    "copy": "x[0].copy_(y[1]); y.copy_(x); result = x, y",
    "scatter": "result = x.scatter(1, INDEX, y), y.scatter_add(0, INDEX, x)",
    "index_add": "result = x.index_add(0, INDEX[0], y), bit.index_add(0, INDEX[0], X)",
    "bits and fractions": "result = bit * 0.5, bit + 0.25, 1.5 - bit, bit * X, bit @ X",
    "bits divided": "result = bit / 4, bit / 2.5, bit.mean(), avg_pool2d(bit.view(1, 1, 2, 2), 2)",
    "where": "result = lib.where(x > 0, x, y), lib.where(x > 0, y, 0.5)",
    "padding": "result = pad(x, (1, 0), value=y[0, 0]), pad(bit, (0, 1), value=0.5)",
    "max_pool2d": "result = max_pool2d(x.view(1, 1, 2, 2) - 100, 2, stride=2, padding=1)",
}
FUNCTIONS = ("conv2d", "avg_pool2d", "max_pool2d", "pad")


def evaluate(case, names):
    names |= {"X": X, "INDEX": INDEX}
    exec(case, names)
    return names["result"] if isinstance(names["result"], tuple) else (names["result"],)


def in_plaintext(case):
    names = {name: getattr(torch.nn.functional, name) for name in FUNCTIONS}
    names |= {"lib": torch, "x": X.clone(), "y": Y.clone(), "bit": (X > 0).float()}
    return [result.float() for result in evaluate(case, names)]


def encrypted(case, x_bits, y_bits):
    def method(name):
        return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)

    x, y = crypten.cryptensor(X, precision=x_bits), crypten.cryptensor(Y, precision=y_bits)
    names = {name: method(name) for name in FUNCTIONS}
    names |= {"lib": crypten, "x": x, "y": y, "bit": (x > 0).float()}
    return [result.get_plain_text().float() for result in evaluate(case, names)]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_mixed_precisions_agree_with_torch(warm, case):
    setups = ("native", 2, PRECISIONS[:3]), ("crypten", 1, PRECISIONS), ("crypten", 3, [(12, 16)])
    for engine, world_size, precisions in setups:
        for bits in precisions:
            for results in warm(world_size, engine=engine).run(encrypted, case, *bits):
                torch.testing.assert_close(results, in_plaintext(case), atol=1e-3, rtol=0)


def test_a_result_has_the_finer_precision_and_operands_keep_theirs(warm):
    def party():
        coarse, fine = crypten.cryptensor(X, precision=12), crypten.cryptensor(Y, precision=20)
        results = coarse * fine, fine * coarse, fine + coarse, crypten.cat([coarse, fine])
        coarse[0] = fine[0]
        return [tensor.encoder.scale for tensor in (*results, coarse, fine)]

    assert warm(2).run(party)[0] == [2**20] * 4 + [2**12, 2**20]


def test_whole_numbers_stay_whole_under_whole_operands(warm):
    def party():
        large = crypten.cryptensor(torch.tensor([2**55]), precision=0)
        return (large * 3 + torch.tensor([1])).get_plain_text().item()

    assert warm(2).run(party) == [3 * 2**55 + 1] * 2


def test_binary_shares_convert_back_at_any_precision(warm):
    def party():
        binary = crypten.cryptensor(X, precision=20).to(crypten.mpc.binary)
        back = binary.to(crypten.mpc.arithmetic), binary.to(crypten.mpc.arithmetic, precision=12)
        return [tensor.get_plain_text() for tensor in back]

    torch.testing.assert_close(warm(2).run(party)[0], [X, X], atol=1e-3, rtol=0)


def test_gradients_flow_through_mixed_precisions_and_numpy_operands(warm):
    def party():
        x = crypten.cryptensor(X, precision=20, requires_grad=True)
        (x * crypten.cryptensor(Y) * np.array([2.0, 0.5])).sum().backward()
        return x.grad.get_plain_text()

    expected = Y * torch.tensor([2.0, 0.5])
    torch.testing.assert_close(warm(2).run(party)[0], expected, atol=1e-3, rtol=0)

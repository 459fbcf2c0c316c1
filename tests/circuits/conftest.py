from types import SimpleNamespace

import numpy as np
import pytest

from mpcpack.numerics import DualArray, Quantizer

# These need concrete-python, and so an environment of their own: .ci/fhe names the folder.
collect_ignore = ["fhe"]


@pytest.fixture
def reference():
    """Calibrates `(exp(x) + x) / 3` on the ten values that follow `np.random.seed(42)`."""

    def calibrate(n_bits):
        draws = np.random.RandomState(42)
        x, unseen = draws.randn(10), draws.randn(10)
        quantizer = Quantizer(n_bits)

        def fn(q_x):
            dual = DualArray(float_array=x, int_array=q_x, quantizer=quantizer)
            total = dual.add(dual.exp(key="exp"), key="add")
            return total.truediv(3, key="third").quantize(key="output")

        q_x = quantizer.quantize(x, key="input")
        fn(q_x)
        return SimpleNamespace(fn=fn, quantizer=quantizer, x=x, unseen=unseen, q_x=q_x)

    return calibrate


def rounded(values):
    return np.rint(values).astype(np.int64)


WEIGHTS = np.array([[1, -2], [0, 1], [-1, 1]])

# Each takes two integer arrays of shape (2, 3). NumPy running it directly is the reference.
PROGRAMS = {
    "arithmetic": lambda x, y: (3 - x) * y - 2 * (-x) + np.array([1, 0, -1]),
    "products": lambda x, y: (x @ y.T, x @ WEIGHTS, WEIGHTS @ y, np.dot(x[0], y[1])),
    "reductions": lambda x, y: (x.sum(), np.max(x, axis=1), y.min(0), np.maximum(x, y[0])),
    "shapes": lambda x, y: (
        np.concatenate([x.T.reshape(2, 3), np.array([[5, -6, 7]]), y[::-1]]),
        np.split(np.stack([x, y], axis=-1), 3, axis=1)[2],
    ),
    "tables": lambda x, y: (rounded(np.exp((x - y) / 4)) + y // 2, x % 3),
    "table per element": lambda x, y: rounded(x[:, :1] / np.array([0.5, 1.5, -2.0])) + y,
    "choices": lambda x, y: (np.where(x < y, x, 2), np.where(np.eye(2, 3), x, -1), abs(y) > 1),
    "unchanged": lambda x, y: (y, y),
}


@pytest.fixture(params=PROGRAMS)
def program(request):
    """A function, an inputset that reaches little but spans [-3, 3], and inputs all over that."""
    ends = [np.full((2, 3), value) for value in (-3, 3)]
    draws = np.random.RandomState(0)
    x, y = draws.randint(-3, 4, (2, 12, 2, 3))
    x[0], y[0], x[1], y[1] = 3, -3, -3, 3
    fn = PROGRAMS[request.param]

    def check(run, count=12):
        results = run(x[:count], y[:count])
        for number in range(count):
            expected = fn(x[number], y[number])
            if isinstance(expected, tuple):
                np.testing.assert_equal([result[number] for result in results], list(expected))
            else:
                np.testing.assert_equal(results[number], expected)

    return SimpleNamespace(fn=fn, inputset=[(end, end) for end in ends], check=check)


@pytest.fixture
def attention():
    """One head of self-attention over 4 tokens, on floats and on 8-bit integers."""
    draws = np.random.RandomState(1)
    weight, bias = draws.randn(4, 12) / 3, draws.randn(12) / 4
    quantizer = Quantizer(8)

    def on_floats(x):
        query, key, value = np.split(x @ weight + bias, 3, axis=-1)
        scores = np.exp(query @ key.T / 2)
        return scores / scores.sum(axis=-1, keepdims=True) @ value

    def fn(q_x):
        x = DualArray(int_array=q_x, quantizer=quantizer, key="input")
        query, key, value = x.linear(weight, bias, "project").enc_split(3, -1, "split")
        scores = query.matmul(key.transpose((1, 0), "turn"), "scores").truediv(2, "damp")
        scores = scores.quantize("logits")
        shifted = scores.sub(scores.max("peak", -1, True), "shift", requant=False).exp("exp")
        weights = shifted.truediv(shifted.sum("total", -1, True), "normalize").requant("weights")
        return weights.matmul(value, "mix").requant("output")

    x = draws.randn(30, 4, 4)
    q_x = quantizer.quantize(x, "input")
    return SimpleNamespace(fn=fn, on_floats=on_floats, quantizer=quantizer, x=x, q_x=q_x)

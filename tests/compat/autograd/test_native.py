"""On the native engine, values and gradients hold over the ranges of docs/operators.md."""

import crypten
import pytest
import torch
from torch.nn import functional

import mpcpack


def on_grid(x):
    return (x.double() * 2**16).round() / 2**16


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


FAR = torch.logspace(1, 9, 12)
EVERYWHERE = on_grid(torch.cat([torch.linspace(-12, 12, 48), FAR, -FAR]))
POSITIVE = on_grid(torch.logspace(-4.8, 9, 60))
DIVISORS = torch.cat([POSITIVE[POSITIVE > 0.01], -POSITIVE[POSITIVE > 0.01]])
SPREADS = torch.tensor([0.003, 0.03, 1, 30, 1e3, 1e4])[:, None]
ROWS = on_grid(normal(6, 16) * SPREADS)
SCORES = on_grid(normal(4, 300) * torch.tensor([[0.01], [3], [100], [1e6]]))


def method(name, *args, **kwargs):
    return lambda x, *others: getattr(x, name)(*others, *args, **kwargs)


def layer(name, *args, mode=True, state=None, **kwargs):
    """The layer of this name, with its statistics after the call."""

    def call(x, *targets):
        is_plain = torch.is_tensor(x)
        torch.manual_seed(0)
        module = getattr(torch.nn if is_plain else crypten.nn, name)(*args, **kwargs).train(mode)
        for key, value in (state or {}).items():
            getattr(module, key).data.copy_(value)
        result = (module.double() if is_plain else module.encrypt())(x, *targets)
        return result, *(getattr(module, key) for key in state or ())

    return call


def curves():
    angles = on_grid(torch.linspace(-20, 20, 40))
    exponents = on_grid(torch.cat([-FAR, torch.linspace(-20, 12, 40)]))
    cases = {name: (method(name), [EVERYWHERE]) for name in ("sigmoid", "tanh", "erf", "abs")}
    cases |= {name: (method(name), [POSITIVE]) for name in ("log", "sqrt")}
    cases |= {name: (method(name), [angles]) for name in ("sin", "cos")}
    cases |= {name: (layer(name), [EVERYWHERE]) for name in ("ReLU", "ReLU6", "Hardtanh")}
    cases |= {
        ("pow", p): (method("pow", p), [DIVISORS[DIVISORS.abs() < limit]])
        for p, limit in [(-2, 1e9), (-1, 1e9), (1, 1e9), (2, 2e4), (3, 500)]
    }
    large = on_grid(torch.tensor([150, 120_000, 3, -5e8, 0.02]))
    divisors = on_grid(torch.tensor([300, 123_456.7, -0.01, 1e9, 0.03]))
    return cases | {
        "gelu": (functional.gelu, [EVERYWHERE]),
        "gelu by tanh": (lambda x: functional.gelu(x, approximate="tanh"), [EVERYWHERE]),
        "softplus": (functional.softplus, [EVERYWHERE]),
        "exp": (method("exp"), [exponents]),
        "reciprocal": (method("reciprocal"), [DIVISORS]),
        "a public dividend": (lambda x: 5000 / x, [DIVISORS[DIVISORS.abs() > 1]]),
        "inv_sqrt": (method("inv_sqrt"), [POSITIVE], torch.rsqrt),
        "pos_pow": (method("pos_pow", 0.7), [DIVISORS[DIVISORS > 0]], lambda x: x**0.7),
        "a scaled log": (lambda x: x.log() * 1e6, [POSITIVE[POSITIVE > 2]]),
        "a scaled root": (lambda x: x.sqrt() * 1e4, [POSITIVE[POSITIVE > 2]]),
        "a huge root": (lambda x: x.sqrt() * 1e5, [torch.tensor([1e10, 1e12]).double()]),
        "zeros": (lambda x: x.abs() + x.norm(1) + x.norm(), [torch.zeros(2)]),
        "div": (method("div"), [large, divisors]),
        "a large gradient": (lambda x, y: x / y * 1e4, [large[:2], divisors[:2]]),
        "a small factor": (lambda x: x * 1e-4, [large]),
        "a large divisor": (lambda x: x / 123_456.7, [large]),
    }


def rows():
    cases = {("norm", p): (method("norm", p, 1), [ROWS]) for p in (1, 2, 3, float("inf"))}
    statistics = {
        "running_mean": SPREADS[:, 0] / 2,
        "running_var": on_grid(torch.tensor([0.01, 0.1, 1, 1e3, 1e5, 1e5])),
    }
    salaries = torch.tensor([31_000, 45_000, 52_000, 78_000, 120_000]).double()
    return cases | {
        "layer norm": (lambda x: functional.layer_norm(x + 5, [16]), [ROWS]),
        "a constant row": (lambda x: functional.layer_norm(x + 5, [16]), [ROWS * 0]),
        "rms norm": (lambda x: functional.rms_norm(x, [16], eps=1e-6), [ROWS]),
        "normalize": (functional.normalize, [ROWS]),
        "std": (method("std", 1), [ROWS]),
        "var": (method("var", 1), [ROWS]),
        "var of salaries": (method("var"), [salaries]),
        "z-scores": (lambda x: (x - x.mean()) / x.std() * 100, [salaries]),
        "max": (lambda x: x.max(1)[0] - x.min(), [ROWS]),
        "cosine": (method("cosine_similarity"), [ROWS, ROWS + ROWS.flip(1) * 2], _cosine),
        "batch norm": (layer("BatchNorm1d", 6, state=statistics), [ROWS.t() + 5]),
        "evaluation": (layer("BatchNorm1d", 6, mode=False, state=statistics), [ROWS.t()]),
        "batch norm of images": (layer("BatchNorm2d", 6), [ROWS.view(1, 6, 4, 4)]),
        "batch norm of volumes": (layer("BatchNorm3d", 6), [ROWS.view(1, 6, 2, 2, 4)]),
    }


def _cosine(x, y):
    return functional.cosine_similarity(x, y)


def layers():
    image = on_grid(normal(2, 2, 5, 7) * 1e4 - 3e4)
    layers = {
        "average": layer("AvgPool2d", 3, 2, 1),
        "average of 35": layer("AvgPool2d", (5, 7)),
        "ceil_mode": layer("AvgPool2d", 2, ceil_mode=True),
        "maximum": layer("MaxPool2d", 3, 2, 1),
        "adaptive average": layer("AdaptiveAvgPool2d", (3, None)),
        "adaptive maximum": layer("AdaptiveMaxPool2d", 3),
        "pad": lambda x: (
            functional.pad(x, (1, 2), value=-1e6)
            if torch.is_tensor(x)
            else crypten.nn.ConstantPad1d((1, 2), -1e6).encrypt()(x)
        ),
    }
    cases = {name: (function, [image]) for name, function in layers.items()}
    small = on_grid(normal(2, 2, 5, 7))
    return cases | {
        "no forward": (
            lambda x: x.cross_entropy(torch.eye(5, 7), skip_forward=True) * 2,
            [small[0, 0]],
            lambda x: (loss := functional.cross_entropy(x, torch.arange(5)) * 2) - loss.detach(),
        ),
        "linear": (layer("Linear", 7, 3), [small]),
        "conv1d": (layer("Conv1d", 5, 2, 3, padding=1), [small[0]]),
        "conv2d": (layer("Conv2d", 2, 4, 3, stride=2), [small]),
        "softmax": (layer("Softmax", 1), [SCORES]),
        "log_softmax": (lambda x: layer("LogSoftmax", 1)(x)[0][:, ::30], [SCORES]),
    }


def losses():
    labels = torch.tensor([0, 299, 7, 100])
    logits = EVERYWHERE[EVERYWHERE.abs() < 1e7]
    bits = torch.arange(len(logits)).remainder(3).double() / 2
    chances = on_grid(torch.tensor([1e-4, 0.01, 0.5, 0.99, 0.9999]))
    cases = {}
    for reduction in ("mean", "sum", "none"):
        entropy = layer("CrossEntropyLoss", reduction=reduction)
        cases |= {
            ("indices", reduction): (lambda x, f=entropy: f(x, labels), [SCORES]),
            ("weights", reduction): (entropy, [SCORES[:3], on_grid(normal(3, 300).abs() / 99)]),
            ("logits", reduction): (
                layer("BCEWithLogitsLoss", reduction=reduction),
                [logits, bits],
            ),
            ("chances", reduction): (layer("BCELoss", reduction=reduction), [chances, bits[:5]]),
            ("l1", reduction): (layer("L1Loss", reduction=reduction), [logits, bits]),
            ("mse", reduction): (layer("MSELoss", reduction=reduction), [ROWS[:5], -ROWS[:5]]),
        }
    equal = torch.zeros(1, 300).double()
    return cases | {"equal": (lambda x: layer("CrossEntropyLoss")(x, labels[:1]), [equal])}


@pytest.mark.parametrize(
    ("cases", "tolerance"), [(curves, 0.001), (layers, 0.002), (losses, 0.002), (rows, 0.01)]
)
@pytest.mark.parametrize(
    "world_size", [None, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3))]
)
def test_wide_ranges(differences_from_torch, cases, tolerance, world_size):
    assert differences_from_torch(cases(), tolerance, world_size, engine="native") == {}


@pytest.mark.parametrize(("cases", "tolerance"), [(losses, 0.002), (layers, 0.002), (rows, 0.01)])
def test_values_need_no_autograd(cases, tolerance):
    for name, (function, data, *reference) in cases().items():
        with torch.no_grad():
            expected = [*reference, function][0](*data)
        result = mpcpack.simulate(function, *data, engine="native")
        close = {"atol": tolerance, "rtol": tolerance, "check_dtype": False}
        torch.testing.assert_close({name: result}, {name: expected}, **close)


def test_batchnorm_keeps_variances_below_a_unit(warm):
    variances = torch.logspace(-9, 5, 15)
    x = on_grid(normal(3, 15) * (variances + 1e-5).sqrt()).float()

    def party():
        norm = crypten.nn.BatchNorm1d(15).eval()
        if mpcpack.current_party().rank == 1:
            norm.running_var.copy_(variances)
        return norm.encrypt(src=1)(crypten.cryptensor(x)).get_plain_text()

    expected = functional.batch_norm(x, 0 * variances, variances)
    torch.testing.assert_close(
        warm(2, engine="native").run(party)[0], expected, atol=1e-4, rtol=0.005
    )


def test_training_follows_torch(warm):
    images, labels = normal(8, 1, 6, 6).float() * 300 + 1000, torch.arange(8) % 3

    def train(library, share):
        torch.manual_seed(0)
        nn = library.nn
        features = nn.BatchNorm2d(1), nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
        model = nn.Sequential(*features, nn.Linear(16, 3))
        model = model if library is torch else model.encrypt()
        optimizer = library.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for _ in range(4):
            optimizer.zero_grad()
            nn.CrossEntropyLoss()(model(share(images)), share(labels)).backward()
            optimizer.step()
        return model.eval()(share(images))

    scores = warm(2, engine="native").run(
        lambda: train(crypten, crypten.cryptensor).get_plain_text()
    )[0]
    torch.testing.assert_close(scores, train(torch, torch.clone).detach(), atol=0.01, rtol=0.005)


@pytest.mark.parametrize("name", ["Dropout", "Dropout2d"])
def test_dropout_scales_values_and_gradients_alike(warm, name):
    def party():
        dropout, results = getattr(crypten.nn, name)(0.3).encrypt(), []
        for requires_grad in (False, True):
            x = crypten.cryptensor(torch.full((20, 20, 1), 7e8), requires_grad=requires_grad)
            results.append(dropout(x) / 7e8)
        results[1].sum().backward()
        x.grad = None
        (kept := dropout(x)).sum().backward()
        return [each.get_plain_text() for each in (*results, kept / 7e8, x.grad)]

    *factors, kept, gradient = warm(2, engine="native").run(party)[0]
    torch.testing.assert_close(gradient, kept, atol=1e-4, rtol=0)
    for factor in factors:
        assert 0.15 < (factor == 0).float().mean() < 0.45
        assert (factor[factor != 0] - 1 / 0.7).abs().max() < 1e-4


def step_of(update, gradient):
    model = crypten.nn.Linear(1, 1, bias=False).encrypt()
    before = model.weight.get_plain_text()
    model(crypten.cryptensor([[gradient]])).sum().backward()
    update(model)
    return (before - model.weight.get_plain_text()).item(), model.weight.grad.get_plain_text()


@pytest.mark.parametrize(
    ("update", "gradient", "expected"),
    [
        (lambda model: model.update_parameters(1e-5), 101.0, 101e-5),
        (lambda model: model.update_parameters(1e-7), -1e6, -0.1),
        (lambda model: model.update_parameters(0.5, grad_threshold=100), -70_000.0, 0),
        (lambda model: model.update_parameters(0.5, 100), 99.0, 49.5),
        (lambda model: crypten.optim.SGD(model.parameters(), lr=1e-5).step(), 101.0, 101e-5),
        (lambda model: crypten.optim.SGD(model.parameters(), 1e-7, 0.9).step(), 1e6, 0.1),
    ],
)
def test_a_large_gradient_and_a_small_rate_take_a_step(warm, update, gradient, expected):
    step, kept = warm(2, engine="native").run(step_of, update, gradient)[0]
    assert step == pytest.approx(expected, abs=2**-15)
    assert kept == gradient


def test_the_data_gets_no_gradient_computed(warm):
    def bytes_of_backward(data_is_trained):
        weight = crypten.cryptensor(normal(8, 8), requires_grad=True)
        loss = (crypten.cryptensor(normal(8, 8), requires_grad=data_is_trained) @ weight).sum()
        crypten.cfg.communicator.verbose = True
        crypten.reset_communication_stats()
        loss.backward()
        return crypten.communicator.get().get_communication_stats()["bytes"]

    one, both = (warm(2, engine="native").run(bytes_of_backward, each)[1] for each in (False, True))
    assert 0 < 2 * one == both

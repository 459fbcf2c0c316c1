"""Every differentiable method against torch's own, from a batch of one, in many dimensions."""

import crypten
import pytest
import torch
from torch.nn import functional

UNARY = "abs cos erf exp neg reciprocal relu relu6 sigmoid sign sin square tanh"
SHAPES = [(1,), (3,), (1, 3), (3, 1), (2, 1, 3)]


def values(*shape, seed=0):
    """Between 0.3 and 1.5 in size, of either sign, and all different."""
    generator = torch.Generator().manual_seed(seed + sum(shape))
    count = torch.Size(shape).numel()
    sizes = torch.linspace(0.3, 1.5, count + 1)[torch.randperm(count, generator=generator)]
    return (sizes * (torch.randint(2, (count,), generator=generator) * 2 - 1)).view(shape)


def is_plain(x):
    return torch.is_tensor(x)


def call(name, *args, **kwargs):
    """The method; on a plain tensor, torch's function of that name if it has no such method."""

    def method(x, *operands):
        if is_plain(x) and not hasattr(x, name):
            return getattr(functional, name)(x, *operands, *args, **kwargs)
        return getattr(x, name)(*operands, *args, **kwargs)

    return method


def cat(parts, dim=0):
    return torch.cat(list(parts), dim)


def selections():
    index, repeated = torch.tensor([2, 0]), torch.tensor([1, 1, -1])
    functions = {
        "integer": lambda x: x[1],
        "product of elements": lambda x: x[0] * x[1] + x.sum(),
        "slices": lambda x: x[..., ::2],
        "new axis": lambda x: x[None, :, 1:],
        "repeated index": lambda x: x[:, repeated],
        "list": lambda x: x[[0, 0, 1]],
        "two indices": lambda x: x[torch.tensor([1, 1]), index],
        "mask": lambda x: x[values(2, 3) > 0],
        "nothing": lambda x: x[:0].sum() + x,
        "iteration": lambda x: sum(row * place for place, row in enumerate(x)),
        "expand": lambda x: x[:, :1].expand(2, -1, 3, 4),
        "repeat": lambda x: x.repeat(2, 1, 2, 1),
        "unfold": lambda x: x.unfold(-1, 3, 1),
        "split": lambda x: x.split(3, dim=-1),
        "split by sizes": lambda x: x.split([2, 0, 1], 1)[::2],
        "unbind": lambda x: x.unbind(),
        "one of unbind": lambda x: x.unbind(-2)[1],
        "cat": lambda x: cat([x, x[:1] * 2]),
        "stack": lambda x: torch.stack([x, x.flip(0)], -1),
        "flip": lambda x: x.flip(0, -1),
        "roll": lambda x: x.roll((1, 2), (0, -1)).roll(1),
        "narrow": lambda x: x.narrow(-1, -3, 2),
        "take": lambda x: x.take(repeated),
        "index_select": lambda x: x.index_select(-1, torch.tensor([1, 1, 3])),
        "gather": lambda x: x.gather(-1, torch.tensor([[[1, 1], [0, 3]]])),
        "transpose": lambda x: x.transpose(dim0=0, dim1=-1)[0].t(),
        "permute": lambda x: x.permute(-1, 0, 1).reshape(2, -1),
        "squeeze": lambda x: x[:1, :1].squeeze((0, 1)).unsqueeze(-1).squeeze(),
        "flatten": lambda x: x.flatten(1).view(-1).clone(),
        "trace": lambda x: x[0].trace() + x[0].t().trace() * 2,
        "cumsum": lambda x: x.cumsum(-2),
        "index_add": lambda x: x.index_add(1, torch.tensor([1, 1]), x[:, :2] * 2),
        "index_add by name": lambda x: x.detach().index_add(1, index, x[:, :2]),
        "scatter_add": lambda x: x.scatter_add(0, torch.tensor([[[1, 0], [1, 1]]]), x[:1, :2, 2:]),
        "scatter": lambda x: x.scatter(0, torch.tensor([[[1, 0]]]), x[:1, 1:2, :2] * 2),
    }
    cases = {name: (function, [values(2, 3, 4)]) for name, function in functions.items()}
    cases["pad"] = call("pad", (1, -1, 0, 2), "constant", 0.5), [values(2, 3)]
    cases["pad with a secret"] = (
        lambda x, fill: x.pad((1, 2), value=fill),
        [values(3), values()],
        lambda x, fill: cat([fill.expand(1), x, fill.expand(2)]),
    )
    cases["take along a dimension"] = (
        lambda x: x.take(repeated.view(1, 3), dimension=-2),
        [values(2, 3, 4)],
        lambda x: x[:, repeated.view(1, 3)],
    )
    return cases


def elementwise():
    cases = {}
    for shape in [(), (1,), (2, 1, 3)]:
        x = values(*shape)
        for name in UNARY.split():
            cases[name, shape] = call(name), [x]
        for name in ("log", "sqrt"):
            cases[name, shape] = call(name), [x.abs()]
        for power in (-2, 0, 1, 2, 5):
            cases["pow", power, shape] = call("pow", power), [x.sign() + x / 4]
        cases |= {
            ("zero to the 0", shape): (call("pow", 0), [x * 0]),
            ("hardtanh", shape): (
                lambda x: x.hardtanh(min_value=-0.5, max_value=1),
                [x],
                call("hardtanh", -0.5, 1),
            ),
            ("inv_sqrt", shape): (call("inv_sqrt"), [x.abs()], torch.rsqrt),
            ("cossin", shape): (call("cossin"), [x], lambda x: (x.cos(), x.sin())),
            ("log in 01", shape): (call("log", input_in_01=True), [x.abs() / 2], torch.log),
            ("1/x in 01", shape): (call("reciprocal", True), [x.abs() / 2], torch.reciprocal),
            ("pos_pow", shape): (call("pos_pow"), [x.abs(), values(3)], torch.pow),
            ("by a fraction", shape): (lambda x: 1 - x / 2.5, [x]),
            ("certain dropout", shape): (call("dropout", 1.0), [x]),
            ("no dropout", shape): (call("dropout", 1.0, training=False), [x]),
            ("polynomial", shape): (
                call("polynomial"),
                [x, values(3)],
                lambda x, c: c[0] * x + c[1] * x**2 + c[2] * x**3,
            ),
        }
    return cases


def products():
    cases = {}
    for first, second in [((), (1,)), ((1, 3), (2, 1)), ((2, 1, 3), (3,))]:
        data = [values(*first), values(*second, seed=1)]
        for name in ("add", "sub", "mul", "div"):
            cases[name, first, second] = call(name), data
            cases[name, first, "public"] = call(name, data[1]), data[:1]
        cases["where", first] = (lambda x, y: x.where(x > 0, y), data)
    shapes = [(3,), (3, 3), (1, 3, 3), (2, 3, 3), (2, 1, 3, 3)]
    pairs = [(a, b) for a in shapes for b in shapes] + [((1,), (2, 1, 1)), ((2, 3, 1), (1,))]
    for first, second in pairs:
        cases["matmul", first, second] = call("matmul"), [values(*first), values(*second, seed=1)]
    for size in (1, 3):
        data = [values(size, seed=seed) for seed in range(3)]
        cases["dot", size] = call("dot"), data[:2]
        cases["weighted dot", size] = call("dot"), data, lambda x, y, w: (x * y * w).sum()
        cases["ger", size] = call("ger"), [data[0], values(2)]
    cases["by name"] = lambda x, y: x.detach().mul(other=y), [values(3), values(3, seed=1)]
    return cases


def reductions():
    cases = {}
    for shape in SHAPES:
        data = [values(*shape)]
        for name in ("sum", "mean", "prod", "max", "min", "norm"):
            cases[name, shape] = call(name), data
        for dim in {0, -1}:
            for name in ("sum", "mean", "prod"):
                cases[name, shape, dim] = call(name, dim), data
                cases[name, shape, dim, "kept"] = call(name, dim, True), data
            for name in ("softmax", "log_softmax"):
                cases[name, shape, dim] = call(name, dim), data
            cases["max", shape, dim] = (lambda x, dim=dim: x.max(dim, True)[0], data)
            cases["min", shape, dim] = call("min", dim, one_hot=False), data, call("min", dim)
            cases["var", shape, dim] = call("var", dim, False), data
            cases["cosine", shape, dim] = (
                call("cosine_similarity", dim),
                [*data, values(*shape, seed=1)],
            )
    for p in (1, 3, float("inf")):
        cases["norm", p] = call("norm", p, -1), [values(2, 1, 3)]
    cases["var", "two dimensions"] = call("var", (0, -1)), [values(2, 2, 3)]
    cases["sum", "all kept"] = call("sum", None, True), [values(2, 3)]
    return cases


def layers():
    cases = {}
    options = [{}, {"stride": 2, "padding": 1}, {"dilation": 2, "groups": 2}]
    for batch in [(), (1,), (2,)]:
        for sides in [(6,), (5, 6)]:
            for chosen in options:
                groups, taps = chosen.get("groups", 1), (2, 3)[: len(sides)]
                image, key = values(*batch, 4, *sides), (batch, sides, *chosen)
                cases["conv", *key] = (
                    call(f"conv{len(sides)}d", **chosen),
                    [image, values(6, 4 // groups, *taps)],
                )
                extra = {"output_padding": 1} if chosen else {}
                cases["transposed", *key] = (
                    call(f"conv_transpose{len(sides)}d", **chosen, **extra),
                    [image, values(4, 3, *taps)],
                )
        data = [values(*batch, 2, 4, 5) * 10]
        for place, pool in enumerate([
            call("avg_pool2d", (2, 3), stride=(1, 2), padding=1),
            call("max_pool2d", 2),
            call("max_pool2d", (3, 2), stride=(2, 3), padding=(1, 0), ceil_mode=True),
            call("adaptive_avg_pool2d", (3, 2)),
            call("adaptive_max_pool2d", (2, 3)),
        ]):  # fmt: skip
            cases["pool", batch, place] = pool, data
    cases["conv of a transposed image"] = (
        lambda x, kernel: call("conv2d")(x.permute(0, 3, 1, 2), kernel),
        [values(2, 4, 4, 3), values(2, 3, 2, 2)],
    )
    cases["global average"] = (
        lambda x: crypten.nn.GlobalAveragePool().encrypt()(x),
        [values(1, 2, 3, 2)],
        call("mean", (2, 3), True),
    )
    return cases | batchnorms()


def batchnorms():
    def normalize(x, weight, bias):
        statistics = [torch.zeros(2), torch.ones(2)]
        if is_plain(x):
            return functional.batch_norm(x, *statistics, weight, bias, True, 0.5), *statistics
        statistics = [crypten.cryptensor(each) for each in statistics]
        return x.batchnorm(weight, bias, *statistics, True, momentum=0.5), *statistics

    weight, bias = values(2), values(2, seed=1)
    cases = {
        ("batchnorm", shape): (normalize, [values(*shape), weight, bias])
        for shape in [(4, 2), (1, 2, 4), (2, 2, 1, 3)]
    }
    cases["public weight"] = lambda x, bias: normalize(x, weight, bias), [values(4, 2), bias]
    return cases


@pytest.mark.parametrize(
    ("cases", "tolerance"),
    [(selections, 1e-3), (products, 0.01), (layers, 0.02), (elementwise, 0.04), (reductions, 0.04)],
)
def test_values_and_gradients_are_torchs(differences_from_torch, cases, tolerance, size):
    assert differences_from_torch(cases(), tolerance, size, engine="crypten") == {}


@pytest.mark.parametrize("cases", [selections, products, layers, elementwise, reductions])
def test_the_native_engine_is_closer(differences_from_torch, cases, size):
    assert differences_from_torch(cases(), 0.002, size, engine="native") == {}


def test_the_mean_of_many_elements_has_a_gradient(warm):
    def party():
        x = crypten.cryptensor(torch.zeros(70_000), requires_grad=True)
        (x.mean() * 7000).backward()
        return x.grad.get_plain_text()

    torch.testing.assert_close(
        warm(2, engine="crypten").run(party)[0], torch.full((70_000,), 0.1), atol=1e-4, rtol=0
    )


def test_a_polynomial_leaves_its_coefficients_alone(differences_from_torch):
    def twice(x):
        coefficients = torch.tensor([1.0, 2.0])
        x.polynomial(coefficients).sum().backward()
        x.grad = None
        return x.polynomial(coefficients)

    assert differences_from_torch({"twice": (twice, [values(3)], lambda x: x + 2 * x * x)}) == {}

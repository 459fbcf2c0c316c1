"""Seeded random programs, each run on plain tensors and on secrets with a dealer."""

import random

import crypten
import pytest
import torch

VIEWS = [
    *("{a}.t()", "{a}[0]", "{a}[-1]", "{a}[1:]", "{a}[..., ::2]", "{a}[:, 0]", "{a}[None]"),
    *("{a}.view(-1)", "{a}.reshape(-1)", "{a}.flatten()", "{a}.squeeze()", "{a}.contiguous()"),
    *("{a}.diagonal()", "{a}.T", "{a}.chunk(2)[1]", "{a}.unbind()[1]", "{a}.narrow(0, 1, 2)"),
    *("torch.transpose({a}, 0, -1)", "torch.flatten({a})", "torch.atleast_2d({a})", "{a}.detach()"),
    "{a}.data",
]
COPIES = [
    *("{a}.clone()", "{a} * 2", "{a} * 1.0", "{a} + 1", "{a} * {b}", "{a} > 0", "{a}.flip(0)"),
    *("{a}[[1, 0]]", "{a}.sum(0)", "{a}.max()", "{a}.double()", "({a} > 0).float()"),
    *("torch.cat([{a}])", "torch.add({a}, 2)", "({a} * 1.5).long()", "{a}.relu()"),
]
WRITES = [
    *("{a}.zero_()", "{a}.fill_(3)", "{a} += 1", "{a} *= 2", "{a} /= 4", "{a}.mul_(0.5)"),
    *("{a}[0] = 2.75", "{a}[-1] = {b}[0]", "{a}.copy_({b})", "{a} -= {b}", "{a} *= {b}"),
    *("{a}.clamp_(-1, 2)", "{a}.neg_()", "{a}.unsqueeze_(0)", "{a}.t_()", "{a}[1] += 2"),
    *("{a}.masked_fill_({b} > 1, 5)", "for row in {a}: row *= 2", "{a}[{b} > 1] = 1"),
]
OPERATIONS = [
    *("{a} + {b}", "{a} - {b}", "{b} - {a}", "{a} * {b}", "{a} @ {b}", "{a} / 4", "{a} * 0.5"),
    *("{a} / ({b} * {b} + 1)", "1 / ({a}.sum() * {a}.sum() + 2)", "{a} < {b}", "{a} == {b}"),
    *("{a} % 2", "{a} // 2", "{a} ** 2", "-{a}", "{a}.abs()", "{a}.relu()", "{a}.sum(0)"),
    *("{a}.cumsum(-1)", "{a}.mean(-1)", "{a}.max(-1).values", "torch.argmax({a}, 0)"),
    *("{a}.long()", "{a}.float()", "{a}.double()", "{a}.bool()", "{a}.t()", "{a}.floor()"),
    *("torch.where({a} > 1, {a}, {b})", "torch.maximum({a}, {b})", "torch.cat([{a}, {b}])"),
    *("({a} > 0) & ({b} < 2)", "{a}.sort().values", "{a}.clamp(-1, 2)", "torch.mul({b}, {a})"),
]
SMOOTH = ["{a}.sigmoid()", "({a} * {a} + 1).sqrt()", "{a}.softmax(-1)", "torch.tanh({a})"]


def inputs(seed):
    """On a grid of quarters, so that both runs break ties alike."""
    generator = torch.Generator().manual_seed(seed)
    x, y, z, n = torch.randint(-8, 9, (4, 3, 3), generator=generator)
    return [x / 4, y / 4, z.double() / 4, n // 2, n > 0]


def run(lines, seed, share, *, learns):
    values = inputs(seed)
    leaf = share(values[0], requires_grad=learns)
    names = {"torch": torch, "v0": leaf * 1}
    names |= {f"v{place}": share(value) for place, value in enumerate(values[1:], 1)}
    names |= {f"p{place}": value for place, value in enumerate(inputs(seed + 1))}
    exec("\n".join(lines), names)
    found = {name: value for name, value in names.items() if name[0] == "v"}
    terms = [
        (value * torch.arange(1.0, value.numel() + 1).view(value.shape)).sum()
        for value in found.values()
        if value.requires_grad
    ]
    if terms:
        sum(terms).backward()
    return found | {"gradient": leaf * 0 if leaf.grad is None else leaf.grad}


def plain(value, requires_grad=False):
    return value.clone().requires_grad_(requires_grad)


def program(seed, makes, writes, others, learns):
    """Only lines that torch takes, with small results, and with no sum of two masks."""
    chance, lines, count = random.Random(seed), [], 5
    while len(lines) < 8:
        a = f"v{chance.choice([*range(count), count - 1, count - 1])}"
        b = chance.choice([f"v{chance.randrange(count)}", *others])
        is_write = writes and chance.random() < 0.4
        line = chance.choice(writes if is_write else makes).format(a=a, b=b)
        line = line if is_write else f"v{count} = {line}"
        try:
            found = run([*lines, line], seed, plain, learns=learns)
        except (RuntimeError, IndexError, TypeError):
            continue
        counts = " + " in line and found[f"v{count}"].dtype is torch.bool
        if not counts and all((value.double().abs() < 1e3).all() for value in found.values()):
            lines.append(line)
            count += not is_write
    return lines


def on_secrets(programs, learns):
    outcomes = {}
    for seed, lines in programs.items():
        try:
            found = run(lines, seed, crypten.cryptensor, learns=learns)
            outcomes[seed] = {name: (x.dtype, x.get_plain_text()) for name, x in found.items()}
        except Exception as error:
            outcomes[seed] = repr(error)
    return outcomes


def differences(parties, programs, learns):
    found = []
    for seed, outcome in parties.run(on_secrets, programs, learns)[0].items():
        if "has been modified" in str(outcome) and ".data" in "".join(programs[seed]):
            continue  # torch overlooks a write through `data`, and gives a wrong gradient
        expected = {
            name: (x.dtype, x.detach().long() if x.dtype is torch.bool else x.detach())
            for name, x in run(programs[seed], seed, plain, learns=learns).items()
        }
        try:
            assert not isinstance(outcome, str), outcome
            for name, (dtype, values) in expected.items():
                assert outcome[name][0] == dtype, f"{name} is {outcome[name][0]}, not {dtype}"
                close = {"atol": 2e-3, "rtol": 2e-3, "msg": lambda text, n=name: f"{n}: {text}"}
                torch.testing.assert_close(outcome[name][1], values, **close)
        except AssertionError as error:
            found.append(f"{seed}: {'; '.join(programs[seed])}: {' '.join(str(error).split())}")
    return found


SEEDS = [range(30), pytest.param(range(30, 400), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS, ids=["few", "many"])
@pytest.mark.parametrize("learns", [False, True])
def test_views_copies_and_writes_act_as_in_torch(either_engine, seeds, learns):
    programs = {seed: program(seed, VIEWS + COPIES, WRITES, [], learns) for seed in seeds}
    assert differences(either_engine, programs, learns) == []


@pytest.mark.parametrize("seeds", SEEDS, ids=["few", "many"])
def test_operations_on_mixed_dtypes_give_torchs_values_and_dtypes(parties, seeds):
    publics = ["p0", "p2", "p3", "p4"]
    programs = {seed: program(seed, OPERATIONS, [], publics, False) for seed in seeds}
    for seed, lines in programs.items():  # last, since no exact operation may follow these
        lines.append("v = " + SMOOTH[seed % len(SMOOTH)].format(a="(v0 + v2)"))
    assert differences(parties, programs, False) == []

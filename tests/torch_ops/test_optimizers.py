"""Adam, clipping and schedulers, beside torch's."""

from functools import partial
from importlib import import_module

import crypten
import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler

import mpcpack

START = torch.tensor([[1.0, -2.0, 0.5]]).repeat(3, 1)
# For each step, a row each of gradients near 0.001, 1 and 1000, which fixed point holds exactly.
GRADIENTS = torch.randn(6, 3, 3, generator=torch.Generator().manual_seed(0))
GRADIENTS = (GRADIENTS * torch.tensor([[1e-3], [1], [1e3]]) * 2**16).round() / 2**16


def secret(values, **options):
    return crypten.cryptensor(values, **options)


def plain(values, **options):
    return values.clone().requires_grad_(options.get("requires_grad", False))


def descend(parameter, optimizer, share, gradients, scheduler=None):
    for gradient in gradients:
        optimizer.zero_grad()
        parameter.grad = share(gradient)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return parameter.detach() if share is plain else parameter.get_plain_text()


def trained(library, share, name, options, schedule=lambda optimizer: None):
    parameter = share(START, requires_grad=True)
    optimizer = getattr(library, name)([parameter], **options)
    return descend(parameter, optimizer, share, GRADIENTS, schedule(optimizer))


def assert_same_steps(parties, *setting, atol=5e-4):
    got = parties.run(lambda: trained(crypten.optim, secret, *setting))[0]
    torch.testing.assert_close(got, trained(torch.optim, plain, *setting), atol=atol, rtol=0)


def test_adam_takes_torchs_steps_for_tiny_and_huge_gradients(either_engine):
    assert_same_steps(either_engine, "Adam", {"lr": 0.1})


@pytest.mark.parametrize(
    "setting",
    [
        ("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "amsgrad": True, "maximize": True}),
        ("Adam", {"lr": 0.1, "weight_decay": 0.5, "eps": 0.01}),
        ("AdamW", {"lr": 0.1, "weight_decay": 0.5}),
        ("AdamW", {}, lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=8)),
        ("Adam", {"lr": 0.1}, lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5)),
    ],
)
def test_every_option_and_scheduler_has_torchs_effect(parties, setting):
    assert_same_steps(parties, *setting)


def test_a_zero_gradient_moves_nothing(parties):
    def party():
        parameter = secret(START, requires_grad=True)
        optimizer = crypten.optim.Adam([parameter], lr=0.1)
        return descend(parameter, optimizer, secret, torch.zeros(3, 3, 3))

    torch.testing.assert_close(parties.run(party)[0], START, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_training_resumes_from_saved_shares(parties, tmp_path):
    def begin():
        parameter = secret(START, requires_grad=True)
        optimizer = crypten.optim.Adam([parameter], lr=0.1)
        descend(parameter, optimizer, secret, GRADIENTS[:3])
        mpcpack.save_shares([parameter, optimizer.state_dict()], tmp_path)

    def resume():
        parameter, state = mpcpack.load_shares(tmp_path)
        with pytest.raises(ValueError, match=r"shape \[3\], but its state has \[3, 3\]"):
            crypten.optim.Adam([secret(START[0])]).load_state_dict(state)
        optimizer = crypten.optim.Adam([parameter])
        optimizer.load_state_dict(state)
        return descend(parameter, optimizer, secret, GRADIENTS[3:])

    parties.run(begin)
    expected = trained(torch.optim, plain, "Adam", {"lr": 0.1})
    torch.testing.assert_close(parties.run(resume)[0], expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "named"), [({"lr": -1}, "learning rate"), ({"betas": (0.9, 1)}, "beta")]
)
def test_a_bad_setting_is_named(options, named):
    with pytest.raises(ValueError, match=named):
        crypten.optim.Adam([torch.zeros(1)], **options)


@pytest.mark.parametrize("library", [torch.optim, crypten.optim])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("AdamW", {"foreach": True}),
    ],
)
def test_any_number_of_named_parameters_and_groups_take_the_rounds_of_one(
    parties, library, name, options
):
    library = library.__name__

    def steps(share, library, count):
        named = [(f"p{place}", share(START[0], requires_grad=True)) for place in range(count)]
        groups = [{"params": named[:1], "lr": 0.03}, {"params": named[1:]}][:count]
        optimizer = getattr(import_module(library), name)(groups, lr=0.1, **options)
        for step, gradient in enumerate(GRADIENTS[:3, 1]):
            for place, (_, parameter) in enumerate(named):
                parameter.grad = None if (step, place) == (0, 2) else share(gradient * (place + 1))
            if share is secret:
                crypten.reset_communication_stats()
            optimizer.step()
        return [parameter for _, parameter in named]

    def party(count):
        parameters = steps(secret, library, count)
        rounds = crypten.communicator.get().get_communication_stats()["rounds"]
        return rounds, crypten.stack(parameters).get_plain_text()

    (one, _), (many, got) = (parties.run(party, count)[0] for count in (1, 40))
    assert many == one > 0
    expected = torch.stack(steps(plain, "torch.optim", 40)).detach()
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=0)


def test_adam_follows_torch_for_gradients_from_a_millionth_to_ten_billion():
    sizes = 10.0 ** torch.arange(-6, 11, dtype=torch.float64)
    noise = torch.rand(60, len(sizes), generator=torch.Generator().manual_seed(0))
    gradients = sizes * (0.5 + noise / 2)

    def moved(parameter, share):
        optimizer = torch.optim.Adam([parameter], lr=0.1)
        for gradient in gradients:
            parameter.grad = share(gradient)
            optimizer.step()
        return parameter.detach()

    start = torch.zeros_like(sizes)
    got = mpcpack.simulate(lambda x: moved(x, partial(secret, precision=28)), start)
    torch.testing.assert_close(got.double(), moved(start.clone(), plain), rtol=0.02, atol=0)


def test_adams_state_from_when_it_held_squares_still_loads(parties):
    def party():
        parameter = secret(START[0], requires_grad=True)
        optimizer = crypten.optim.Adam([parameter], lr=0.1)
        moments = {"mean": secret([3.0] * 3, precision=32), "step": 1, "betas": (0.9, 0.999)}
        state = {0: moments | {"mean_square": secret([9.0] * 3, precision=32)}}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return descend(parameter, optimizer, secret, torch.full((1, 3), 3.0))

    torch.testing.assert_close(parties.run(party)[0], START[0] - 0.1, atol=1e-4, rtol=0)


def test_another_optimizer_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="RMSprop cannot step secret"):
        mpcpack.simulate(lambda x: torch.optim.RMSprop([x]), torch.ones(2))


def test_clipping_is_torchs(parties):
    def clipped(share):
        found = []
        for clip in (
            lambda parameters: clip_grad_norm_(parameters, 2.0),
            lambda parameters: clip_grad_norm_(iter(parameters), 1e5),
            lambda parameters: clip_grad_norm_(parameters[1], 0.1, norm_type="inf"),
            lambda parameters: clip_grad_value_(parameters, 0.5),
        ):
            parameters = [share(row, requires_grad=True) for row in START]
            for parameter, gradient in zip(parameters, GRADIENTS[0], strict=True):
                parameter.grad = share(gradient)
            found += [clip(parameters), *(parameter.grad for parameter in parameters)]
        return [x if share is plain else x.get_plain_text() for x in found if x is not None]

    got = parties.run(lambda: clipped(secret))[0]
    torch.testing.assert_close(got, clipped(plain), atol=1e-4, rtol=1e-3)

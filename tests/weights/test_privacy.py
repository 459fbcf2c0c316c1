import math
import random

import numpy as np
import pytest
import torch
from scipy import stats

from mpcpack import pack_model, unpack_model
from mpcpack.weights import (
    Gaussian,
    Int8,
    Laplace,
    Pipeline,
    Qsgd,
    RandomizedResponse,
    Zstd,
    decode,
    split_samples,
)


def through(codec, data):
    return decode(codec.encode(data))


# From dp_accounting.get_sigma_gaussian(epsilon, delta), in Google's dp-accounting 0.6.0.
@pytest.mark.parametrize(
    ("epsilon", "delta", "sigma"),
    [
        (1, 1e-5, 3.7306316348159374),
        (1e-6, 1e-12, 4122525.4063785225),
        (0.01, 1e-5, 243.78543767569604),
        (0.1, 1e-9, 50.209818263015066),
        (2, 0.3, 0.5208454012576721),
        (10, 1e-5, 0.4998886197090323),
        (50, 1e-12, 0.19071044240637453),
        (1000, 1e-5, 0.02458178335165422),
    ],
)
def test_gaussian_calibration_matches_an_independent_library(epsilon, delta, sigma):
    assert Gaussian(epsilon, delta, 3).sigma == pytest.approx(3 * sigma, rel=1e-8)


@pytest.mark.parametrize(
    ("codec", "law"),
    [
        (Gaussian(1, 1e-5, 1, seed=0), stats.norm(scale=3.731)),
        (Laplace(0.5, 3, seed=0), stats.laplace(scale=6)),
    ],
    ids=["gaussian", "laplace"],
)
def test_noise_has_its_distribution_and_no_correlation(codec, law):
    noise = through(codec, np.zeros(100_000))
    assert stats.kstest(noise, law.cdf).pvalue > 0.01
    assert noise.std() == pytest.approx(law.std(), rel=0.015)
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.015


def test_unseeded_noise_has_the_same_distribution():
    noise = through(Gaussian(1, 1e-5, 1), np.zeros(50_000))
    assert stats.kstest(noise, stats.norm(scale=3.731).cdf).pvalue > 1e-9


def clipped(mechanism, data, **options):
    """The output less the noise, which the same seed repeats on zeros."""
    outputs = [
        through(mechanism(seed=1, **options), torch.utils._pytree.tree_map(scale, data))
        for scale in (torch.clone, torch.zeros_like)
    ]
    return torch.utils._pytree.tree_map(torch.sub, *outputs)


def gaussian(**options):
    return Gaussian(1, 1e-5, 2, **options)


def laplace(**options):
    return Laplace(1, 2, **options)


@pytest.mark.parametrize(("mechanism", "unit"), [(gaussian, [0.6, 0.8]), (laplace, [3 / 7, 4 / 7])])
def test_each_sample_is_clipped_so_that_any_two_are_within_the_sensitivity(mechanism, unit):
    rows = torch.tensor([[30, 40], [-3e200, -4e200], [0.1, 0.2], [0, 0]], dtype=torch.float64)
    expected = torch.tensor([unit, [-x for x in unit], [0.1, 0.2], [0, 0]], dtype=torch.float64)
    torch.testing.assert_close(clipped(mechanism, rows), expected)
    torch.testing.assert_close(clipped(mechanism, (rows, torch.arange(4)))[0], expected)
    named = clipped(mechanism, ({"a": rows[:, 0], "b": rows[:, 1]}, torch.arange(4)))[0]
    torch.testing.assert_close(torch.stack([named["a"], named["b"]], dim=1), expected)


def test_a_state_dict_is_one_sample_and_so_is_a_matrix_on_request():
    state = clipped(gaussian, {"a": torch.full((3, 3), 10.0), "b": torch.full((7,), 10.0)})
    torch.testing.assert_close(state, {"a": torch.full((3, 3), 0.25), "b": torch.full((7,), 0.25)})
    matrix = clipped(gaussian, torch.ones(4, 4), per_sample=False)
    torch.testing.assert_close(matrix, torch.full((4, 4), 0.25))


MECHANISMS = [gaussian, laplace, lambda **options: RandomizedResponse(1, **options)]


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_noise_neither_reads_nor_advances_the_global_generators(mechanism):
    def noise():
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        return mechanism().encode(torch.zeros(200)), torch.rand(1).item(), np.random.rand()

    first, second = noise(), noise()
    assert first[0] != second[0]
    torch.manual_seed(0), np.random.seed(0)
    assert first[1:] == (torch.rand(1).item(), np.random.rand())


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_a_seed_repeats_a_run_but_not_a_call_and_is_never_packed(mechanism):
    codec, zeros = mechanism(seed=987654321), torch.zeros(200)
    first = codec.encode(zeros)
    assert first == mechanism(seed=987654321).encode(zeros) != codec.encode(zeros)
    assert b"987654321" not in first


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.ones(3, dtype=torch.uint8), "no tensor that it can protect"),
        ((torch.ones(3, 2, dtype=torch.uint8), torch.ones(3)), "cannot protect '0'"),
        ([1.0, 2.0], "cannot protect '0'"),
        ({"a": torch.ones(1), "b": torch.eye(2).to_sparse()}, "cannot protect 'b'"),
        ({"a": torch.ones(1), "b": torch.ones(1, dtype=torch.cfloat)}, "cannot protect 'b'"),
        ({"a": torch.ones(1), "b": np.ones(1, ">f4")}, "cannot protect 'b'"),
        (list(torch.nn.Linear(2, 3).parameters()), "pass weights as a dict"),
        ((torch.ones(3, 2), torch.ones(3)), r"weights as a dict.*public=\['1'\]"),
        ({"fc": (np.ones((3, 2)), np.ones(2))}, "cannot protect 'fc.1'"),
        ((torch.ones(3, 2), torch.arange(5)), "cannot protect '1'"),
        ((torch.ones(3, 2), [0.5, 0.1, 0.2]), "cannot protect '1.0'"),
        ([torch.ones(2), torch.ones(2), torch.tensor(41)], "cannot protect '2'"),
        *(
            ({"a": torch.ones(1), "b": value}, "cannot protect 'b'")
            for value in (torch.arange(3), torch.tensor(41), 0.5, np.float32(2), 41, True, "ill")
        ),
    ],
)
def test_data_that_would_leave_without_noise_is_refused(data, message):
    with pytest.raises(TypeError, match=message):
        gaussian().encode(data)


def test_an_empty_batch_stays_empty():
    assert through(laplace(), (torch.ones(0, 3), torch.arange(0)))[0].shape == (0, 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Gaussian(0, 1e-5, 1),
        lambda: Gaussian(1, 0, 1),
        lambda: Gaussian(1, 1, 1),
        lambda: Laplace(math.nan, 1),
        lambda: Laplace(1, math.inf),
        lambda: RandomizedResponse(-1),
        lambda: RandomizedResponse(1, num_classes=1),
    ],
)
def test_meaningless_privacy_parameters_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


def test_randomized_response_bounds_the_likelihood_ratio_by_epsilon():
    codec, count = RandomizedResponse(1.5, num_classes=2, seed=0), 100_000
    reports = [through(codec, torch.full((count,), value)) for value in (0, 1)]
    first, second = (torch.bincount(bits[:, 0] * 2 + bits[:, 1]) for bits in reports)
    assert (first / second).log().abs().max() == pytest.approx(1.5, abs=0.04)


def test_class_frequencies_can_be_estimated_from_noisy_bits():
    codec = RandomizedResponse(2, num_classes=3, seed=0)
    bits = through(Pipeline(codec, Zstd()), np.repeat([0, 1, 2], [35_000, 15_000, 0]))
    assert codec.estimate(bits).tolist() == pytest.approx([0.7, 0.3, 0], abs=0.02)


def test_randomized_response_takes_a_batchs_features_or_its_labels():
    batch = (torch.zeros(5000, 2), torch.arange(5000) % 3)
    features, labels = through(RandomizedResponse(2 * math.log(3), seed=0), batch)
    assert features.mean() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(labels, batch[1])
    features, labels = through(RandomizedResponse(1, 3, labels=True), batch)
    assert torch.equal(features, batch[0])
    assert labels.shape == (5000, 3)


@pytest.mark.parametrize(
    ("values", "classes"), [([0, 2], None), ([0.5], None), ([3], 3), ([-1], 3)]
)
def test_randomized_response_refuses_values_outside_its_domain(values, classes):
    with pytest.raises(ValueError, match="num_classes"):
        RandomizedResponse(1, classes).encode(torch.tensor(values))


def test_ranks_add_different_noise_even_in_a_seeded_launch(warm):
    first, second = warm(2, seed=0).run(Gaussian(1, 1e-5, 1).encode, torch.zeros(4))
    assert not torch.equal(decode(first), decode(second))


@pytest.mark.parametrize("group", [tuple, list])
@pytest.mark.parametrize("count", [2, 3])
def test_all_inputs_of_a_sample_are_features_and_are_clipped_together(group, count):
    batch = (group(torch.ones(4, 5) for _ in range(count)), torch.arange(4))
    features, labels = through(Laplace(1e9, sensitivity=2), batch)
    assert torch.allclose(torch.cat(list(features), dim=1).sum(1), torch.ones(4))
    assert labels.equal(batch[1])


def test_the_second_input_of_a_single_sample_is_no_label():
    sample = split_samples(((torch.ones(4, 5), torch.ones(4, 3)), torch.arange(4)))[2]
    features, label = through(Laplace(1e9, sensitivity=2), sample)
    assert torch.allclose(torch.cat(features), torch.full((8,), 1 / 8))
    assert label == 2


def test_what_the_caller_names_as_public_travels_as_it_is():
    data = {"w": torch.zeros(9), "ids": torch.arange(3), "about": {"loss": 0.5, "at": np.ones(2)}}
    back = through(gaussian(public=["ids", "about"]), data)
    assert back.pop("w").all()
    torch.testing.assert_close(back, {"ids": data["ids"], "about": data["about"]}, atol=0, rtol=0)
    with pytest.raises(TypeError, match="cannot protect 'ids'"):
        gaussian(public=["id", "about"]).encode(data)


@pytest.mark.parametrize("labels", [[2, 0], ["cat", "dog"], np.array([True, False])])
def test_class_labels_need_no_naming(labels):
    assert list(through(gaussian(), (torch.ones(2, 3), labels))[1]) == list(labels)


def test_randomized_response_refuses_a_fraction_that_passes_for_labels():
    with pytest.raises(TypeError, match="cannot protect '1'"):
        RandomizedResponse(1).encode((torch.ones(3, 2), torch.rand(3)))


def normalizing_model():
    """Its channels' deviations span four magnitudes, as a pretrained model's do."""
    torch.manual_seed(0)
    norm, inputs = torch.nn.BatchNorm1d(16, momentum=None), torch.randn(200, 16)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), norm, torch.nn.Linear(16, 4))
    model[0].weight.data, model[0].bias.data = torch.eye(16), torch.zeros(16)
    norm.weight.data.uniform_(0.5, 2), norm.bias.data.normal_()
    inputs *= torch.logspace(-3, 1, 16)
    model(inputs)
    return model.eval(), inputs


@pytest.mark.parametrize("form", ["state dict", "values", "packed"])
@pytest.mark.parametrize(
    ("codec", "error"),
    [
        (Int8(), 0.02),
        (Qsgd(127, seed=0), 0.1),
        (Gaussian(1e14, 1e-5, 50, seed=0), 0.02),
        (Pipeline(Gaussian(1, 1e-5, 1, seed=0), Int8()), math.inf),
        (Laplace(1, 1, seed=0), math.inf),
    ],
    ids=repr,
)
def test_a_model_with_batch_norm_stays_usable(codec, error, form):
    model, inputs = normalizing_model()
    state, expected = model.state_dict(), model(inputs)
    if form == "packed":
        model = unpack_model(pack_model(model, inputs, codec=codec))
    elif form == "values":
        model.load_state_dict(dict(zip(state, through(codec, [*state.values()]), strict=True)))
    else:
        model.load_state_dict(through(codec, state))
    assert (model(inputs) - expected).norm() / expected.norm() < error
    assert all((v > 0).all() for name, v in model.state_dict().items() if "running_var" in name)


def test_quantizers_know_statistics_under_other_names():
    state = normalizing_model()[0].state_dict()
    back = through(Int8(), {str(i): v for i, v in enumerate(state.values()) if v.dim()})
    assert back["4"].equal(state["1.running_mean"])
    assert back["5"].equal(state["1.running_var"])


@pytest.mark.parametrize("codec", [Laplace(0.1, 2, seed=0), Gaussian(1, 1e-5, 2, seed=0)], ids=repr)
def test_outputs_fill_one_grid_whatever_the_input(codec):
    def finest_step(value):
        outputs = through(codec, np.full((5000, 1), value))
        return next(bits for bits in range(1075) if not (outputs * 2.0**bits % 1).any())

    (bits,) = set(map(finest_step, [0.0, 1.0, 1 / 3, -1e-12]))
    assert bits < 30


def test_the_far_tail_of_the_noise_has_no_end_and_no_gaps(monkeypatch):
    words = iter([0, 0, 0, 0, 0, 2**63 + 1])
    monkeypatch.setattr("os.urandom", lambda size: next(words).to_bytes(size, "little"))
    assert through(Laplace(1, 1), np.zeros(1))[0] == pytest.approx(51 * math.log(2))

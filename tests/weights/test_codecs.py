import copy
import dataclasses
import logging
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import zstandard

from mpcpack import PackError, pack_values
from mpcpack.packing.values import pack_document, unpack_document
from mpcpack.weights import (
    BFloat16,
    Codec,
    Gaussian,
    Int8,
    Laplace,
    Pipeline,
    Qsgd,
    Zstd,
    as_tensors,
    decode,
    split_samples,
)

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
every_codec = pytest.mark.parametrize(
    "codec",
    [
        Zstd(),
        BFloat16(),
        Int8(),
        Qsgd(256),
        Gaussian(1e12, 1e-5, 1e3),
        Laplace(1e9, 1e4),
        Pipeline(BFloat16(), Int8(), Zstd()),
    ],
    ids=lambda codec: type(codec).__name__,
)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def through(codec, data):
    return decode(codec.encode(data))


@every_codec
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_any_shape_and_float_dtype_comes_back_close_and_the_input_is_untouched(codec, dtype):
    state = {
        "scalar": normal(dtype=dtype),
        "empty": normal(2, 0, dtype=dtype),
        "zeros": torch.zeros(300, dtype=dtype),
        "constant": torch.full((3,), -2.0, dtype=dtype),
        "strided": normal(8, 4, 6, dtype=dtype).permute(2, 0, 1)[::2],
        "nested": [normal(3, dtype=dtype)],
    }
    before = copy.deepcopy(state)
    torch.testing.assert_close(through(codec, state), before, atol=0.08, rtol=0)
    torch.testing.assert_close(state, before, atol=0, rtol=0)


@every_codec
def test_a_state_dict_loads_again_and_its_integers_are_exact(codec):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model[1].num_batches_tracked += 2**40 + 1
    back = codec.decode(codec.encode(model.state_dict()))
    assert back._metadata == model.state_dict()._metadata
    assert back["1.num_batches_tracked"] == 2**40 + 1
    model.load_state_dict(back)


@every_codec
@pytest.mark.parametrize("convert", [lambda t: t, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_labels_stay_exact_even_as_floats(codec, convert):
    batch = convert(normal(50, 3)), convert(normal(50, dtype=torch.float64) / 3)
    if isinstance(codec, Gaussian | Laplace):
        codec = dataclasses.replace(codec, public="1")
    features, labels = through(codec, batch)
    assert (type(features), features.dtype) == (type(batch[0]), batch[0].dtype)
    assert abs(features - batch[0]).max() < 0.06
    assert labels.tolist() == batch[1].tolist()


def test_a_data_loaders_list_and_a_list_of_samples_keep_their_labels():
    batch = [normal(5, 3), normal(5) / 3]
    assert torch.equal(through(Int8(), batch)[1], batch[1])
    samples = through(Int8(), split_samples(batch))
    assert torch.equal(torch.stack([label for _, label in samples]), batch[1])


def test_a_model_is_not_data():
    with pytest.raises(TypeError, match="state_dict"):
        Zstd().encode(torch.nn.Linear(1, 1))


def test_zstd_gives_back_every_bit_and_type():
    bits = torch.randint(0, 4, (4096,), dtype=torch.uint8) * 85
    read_only = np.arange(500.0)[::-1]
    read_only.flags.writeable = False
    data = {
        "tensors": [bits.view(dtype) for dtype in (*FLOATS, torch.int64, torch.complex128)],
        "others": [bits > 0, torch.nn.Parameter(normal(99)), normal(99).requires_grad_(), "text"],
        "odd": [torch.eye(9).to_sparse(), read_only, np.array(["a"]), np.arange(99, dtype=">i4")],
        "two blocks": torch.arange(2**20 + 7, dtype=torch.int32),
    }
    assert pack_values(through(Zstd(), data)) == pack_values(data)


def test_byte_planes_beat_zstd_on_a_pickle():
    weights = normal(200_000) * 0.02
    ours = len(Zstd().encode(weights))
    assert weights.nbytes / ours > 1.18
    assert len(zstandard.compress(pickle.dumps(weights.numpy()))) / ours > 1.08


def edited(encoded, edit):
    values = unpack_document(encoded, "encoded")
    edit(values)
    return pack_document("encoded", values)


def claiming(shape):
    def edit(values):
        notes = values["stages"][0][1]
        notes[0] = (notes[0][0], shape, notes[0][2])

    return edited(Zstd().encode(torch.zeros(1000)), edit)


def test_the_receiver_bounds_the_decompressed_size():
    encoded = Zstd().encode(torch.zeros(1000))
    assert len(Zstd(max_bytes=4000).decode(encoded)) == 1000
    with pytest.raises(PackError, match="over the limit of 3,999"):
        Zstd(max_bytes=3999).decode(encoded)
    with pytest.raises(PackError, match="over the limit of 1,073,741,824"):
        decode(claiming([2**40]))
    with pytest.raises(PackError, match="frame's size"):
        decode(claiming([10]))


def test_bfloat16_rounds_as_torch_does_but_never_to_infinity():
    values = torch.cat([normal(99), torch.tensor([math.inf, math.nan])])
    expected = values.bfloat16().float()
    torch.testing.assert_close(
        through(BFloat16(), values), expected, atol=0, rtol=0, equal_nan=True
    )
    assert through(BFloat16(), torch.tensor(torch.finfo(torch.float32).min)).isfinite()
    with pytest.raises(ValueError, match="range of BFloat16"):
        BFloat16().encode(torch.tensor(1e300, dtype=torch.float64))


def test_int8_with_a_given_scale_matches_torch():
    values = normal(1000) * 20
    expected = torch.fake_quantize_per_tensor_affine(values, 0.25, -7, -128, 127)
    assert torch.equal(through(Int8(scale=torch.tensor(0.25), zero_point=-7), values), expected)


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_calibrated_int8_errs_by_half_a_step_and_keeps_zero(size):
    values = torch.cat([torch.zeros(1), normal(1000) + 2]).double() * size
    back = through(Int8(), values)
    assert back[0] == 0
    assert (back - values).abs().max() <= (values.max() - values.min()) / 255 / 2 * (1 + 1e-9)


@pytest.mark.parametrize("levels", [1, 4, 256])
def test_qsgd_is_unbiased_and_lands_on_neighbouring_levels(levels):
    vector, repeats = torch.tensor([0.3, -1.7, 0.0, 0.05, 0.9], dtype=torch.float64), 20_000
    draws = through(Qsgd(levels, bucket_size=5, seed=0), vector.repeat(repeats, 1))
    step = vector.norm() / levels
    torch.testing.assert_close(draws / step, (draws / step).round())
    assert ((draws - vector).abs() < step).all()
    assert ((draws.mean(0) - vector).abs() < 4 * step / 2 / math.sqrt(repeats)).all()


@pytest.mark.parametrize("codec", [Qsgd(256), Qsgd(3), Int8()], ids=repr)
def test_quantizers_spend_a_byte_a_value(codec):
    norms = 4 * 196 if isinstance(codec, Qsgd) else 0
    assert len(codec.encode(normal(100_000))) < 100_000 + norms + 1000


def test_qsgds_error_does_not_grow_with_the_tensor():
    weights = normal(1000, 1000)
    assert (through(Qsgd(127), weights) - weights).norm() < 0.08 * weights.norm()


def test_qsgd_survives_a_short_last_bucket_and_extreme_sizes():
    for size in (1e-200, 1e200):
        values = normal(10, dtype=torch.float64) * size
        back = through(Qsgd(100, bucket_size=4), values)
        torch.testing.assert_close(back / size, values / size, atol=0.04, rtol=0)
    with pytest.raises(ValueError, match=r"too large for torch\.float16"):
        Qsgd(1).encode(torch.full((9,), 60_000, dtype=torch.float16))


@pytest.mark.parametrize("codec", [Int8(), Qsgd(4), Laplace(1, 1)], ids=repr)
def test_values_that_are_not_finite_are_named(codec):
    with pytest.raises(ValueError, match=r"'layer\.bias' holds NaN"):
        codec.encode({"layer": {"bias": torch.tensor([1.0, math.nan])}})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Qsgd(0), "from 1 to 256"),
        (lambda: Qsgd(2.5), "integer"),
        (lambda: Int8(scale=0), "positive"),
        (lambda: Int8(zero_point=3), "needs a scale"),
        (lambda: Int8(1.0, 200), "from -128 to 127"),
        (lambda: Zstd(99), "from 1 to 22"),
        (lambda: Pipeline(Zstd), r"Write Zstd\(\)"),
        (lambda: Pipeline("zstd"), "Expected a codec"),
        (lambda: Pipeline(Zstd(), Int8()), "cannot follow"),
        (lambda: Pipeline(Pipeline(Int8()), Laplace(1, 1)), "cannot follow"),
    ],
)
def test_bad_settings_are_refused_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_pipeline_takes_arguments_a_list_or_pipelines():
    forms = [(Int8(), Zstd()), ([Int8(), Zstd()],), (Pipeline(Int8()), Pipeline(), Zstd())]
    assert len({Pipeline(*form).encode(normal(999)) for form in forms}) == 1


def test_each_stage_logs_its_sizes(caplog):
    with caplog.at_level(logging.INFO, "mpcpack.weights"):
        Pipeline(BFloat16(), Int8()).encode(normal(100))
    assert caplog.messages == [
        "BFloat16(): 400 -> 200 bytes (2.00x)",
        "Int8(): 200 -> 100 bytes (2.00x)",
    ]


class Scale(Codec):
    def __init__(self, factor=2):
        self.factor = factor

    def settings(self):
        return {"factor": self.factor}

    def encode_tensor(self, tensor):
        return tensor.mul_(self.factor).to(torch.int16)

    def decode_tensor(self, tensor):
        return tensor / self.factor


class Shift:
    """Not a subclass, with an argument that must not travel."""

    def __init__(self, secret):
        self.secret = secret

    def encode(self, data):
        return data.add_(self.secret)

    def decode(self, encoded):
        return encoded - self.secret


def test_a_users_codec_is_rebuilt_from_its_recorded_settings():
    batch = (torch.tensor([0.25, 0.5], dtype=torch.float64), torch.tensor([0.1, 0.2]))
    for codec in (Scale(4), Pipeline(Scale(4), Zstd())):
        encoded = codec.encode(batch)
        torch.testing.assert_close(decode(encoded), batch)
        torch.testing.assert_close(Scale(8).decode(encoded), batch)


def test_a_users_codec_without_settings_must_be_brought_by_the_receiver():
    values, codec = torch.ones(3), Pipeline(Shift(10), Shift(200), Zstd())
    encoded = codec.encode(values)
    assert codec.decode(encoded).tolist() == values.tolist() == [1, 1, 1]
    with pytest.raises(PackError, match=r"Shift.*key="):
        decode(encoded)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda v: v.update(codec_chain=2), "Upgrade"),
        (lambda v: v.update(stages=[("lzma", {})]), "unknown codec"),
        (lambda v: v.update(stages=[("noise", "")] * 33), "too long"),
        (lambda v: v.update(stages=[("int8", {5: None})]), "int8 stage"),
        (lambda v: v["stages"][0][1].update({"class": "os.system"}), "not defined here"),
        (
            lambda v: v["stages"][0][1].update(
                {"class": "mpcpack.weights.lossy.Int8", "settings": {}}
            ),
            "built-in",
        ),
    ],
)
def test_a_chain_that_cannot_be_followed_is_a_pack_error(edit, message):
    with pytest.raises(PackError, match=message):
        decode(edited(Scale().encode(normal(3)), edit))


def test_truncated_bytes_and_the_wrong_kind_are_refused():
    with pytest.raises(PackError, match="truncated"):
        decode(Zstd().encode(normal(999))[:-1])
    with pytest.raises(PackError, match="unpack_values"):
        decode(pack_values(normal(3)))


def test_numpy_features_become_tensors_and_samples_without_a_copy():
    batch = (np.zeros((3, 2), np.float32), np.arange(3))
    features, _ = as_tensors(batch)
    samples = split_samples(batch)
    batch[0][1] = 7
    assert features[1].tolist() == samples[1][0].tolist() == [7, 7]
    assert [label.item() for _, label in samples] == [0, 1, 2]


def test_a_batch_may_have_named_features_and_a_list_of_labels():
    (_, _), (features, label) = split_samples(({"ids": np.eye(2)}, ["cat", "dog"]))
    assert (features["ids"].tolist(), label) == ([0, 1], "dog")
    with pytest.raises(ValueError, match="same length"):
        split_samples((np.eye(2), np.arange(3)))


def golden_data():
    return {"weight": torch.arange(600.0).reshape(20, 30) % 7 - 3, "steps": np.arange(3)}


# The int8 file went through BFloat16 too: half a step of each.
@pytest.mark.parametrize(("name", "error"), [("zstd", 0), ("int8", 6 / 510 + 2**-7), ("qsgd", 0.2)])
def test_version_1_files_stay_readable(name, error):
    encoded = (Path(__file__).parent / "golden" / f"{name}-v1.safetensors").read_bytes()
    torch.testing.assert_close(decode(encoded), golden_data(), atol=error, rtol=0)

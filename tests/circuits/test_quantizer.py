from pathlib import Path

import numpy as np
import pytest
import torch

from mpcpack import PackError, pack_values
from mpcpack.numerics import Quantizer
from mpcpack.packing.values import pack_document

GOLDEN = Path(__file__).parent / "golden" / "quantizer-v1.mpcpack"


def test_first_use_calibrates_a_key_and_later_uses_keep_it():
    quantizer = Quantizer(4)
    assert quantizer.quantize([-3.5, 1.0, 0.2], key="x").tolist() == [-7, 2, 0]
    assert quantizer.quantize([10.0, -10.0], key="x").tolist() == [20, -20]
    assert quantizer.quantize([10.0, -10.0], key="x", clip=True).tolist() == [7, -7]
    assert quantizer.scale_dict == {"x": (0.5, 0)}
    assert quantizer.dequantize([3, -1], key="x").tolist() == [1.5, -0.5]
    assert quantizer.dequantize(3, "x") == 1.5


def test_asymmetric_calibration_uses_every_code():
    quantizer = Quantizer(4)
    assert quantizer.quantize([-1.0, 0.0, 6.5], "x", is_symmetric=False).tolist() == [-8, -6, 7]
    assert quantizer.scale_dict["x"] == (0.5, -6)
    assert quantizer.quantize([-9.0, 9.0], "x", clip=True).tolist() == [-8, 7]


@pytest.mark.parametrize("n_bits", [2, 3, 8, 32])
@pytest.mark.parametrize("is_symmetric", [True, False])
def test_calibrated_values_fit_and_come_back_within_half_a_step(n_bits, is_symmetric):
    draws = np.random.RandomState(0)
    for values in [[0.0], [0.3, 0.3], [-5], [-1e-9, 4.0], [-4.0, 1e-9], *draws.randn(50, 4) + 1]:
        quantizer = Quantizer(n_bits)
        codes = quantizer.quantize(values, "x", is_symmetric)
        assert -(2 ** (n_bits - 1)) <= codes.min() <= codes.max() < 2 ** (n_bits - 1)
        error = np.abs(quantizer.dequantize(codes, key="x") - values).max()
        assert error <= quantizer.scale_dict["x"][0] * 0.50001


def test_torch_parameters_are_accepted():
    weights = torch.nn.Parameter(torch.tensor([1.0, -7.0]))
    assert Quantizer(4).quantize(weights, "w").tolist() == [1, -7]


@pytest.mark.parametrize(("floats", "grid"), [([-2, 1, 3], (0.5, 0)), ([3, 6, 8], (0.5, -10))])
def test_dequantize_calibrates_a_new_key_from_matching_floats(floats, grid):
    quantizer = Quantizer()
    np.testing.assert_allclose(quantizer.dequantize([-4, 2, 6], floats, key="y"), floats)
    assert quantizer.scale_dict["y"] == pytest.approx(grid)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: Quantizer(1), ValueError, "from 2 to 32"),
        (lambda q: Quantizer(8.0), ValueError, "from 2 to 32"),
        (lambda q: q.quantize([], "new"), ValueError, "'new' on an empty array"),
        (lambda q: q.quantize([1.0, np.nan], "new"), ValueError, "infinity or NaN"),
        (lambda q: q.quantize([np.inf], "x"), ValueError, "Cannot quantize inf"),
        (lambda q: q.quantize([np.nan], "x", clip=True), ValueError, "Cannot quantize nan"),
        (lambda q: q.quantize([1e30], "x"), ValueError, "no integer stands for it"),
        (lambda q: q.quantize([1j], "new"), TypeError, "real numbers"),
        (lambda q: q.quantize([1.0], None), TypeError, "key must be a string"),
        (lambda q: q.dequantize([1], key="new"), ValueError, r"calibrated: \['x'\]"),
        (lambda q: q.dequantize([1.5], key="x"), TypeError, "must hold integers"),
        (lambda q: q.dequantize([1, 90, 5], [3, -1, 9], "new"), ValueError, "no scale maps"),
    ],
)
def test_bad_input_is_refused_and_calibrates_nothing(call, error, message):
    quantizer = Quantizer()
    quantizer.quantize([1.0], "x")
    with pytest.raises(error, match=message):
        call(quantizer)
    assert list(quantizer.scale_dict) == ["x"]


def test_saving_keeps_every_scale_exactly(reference, tmp_path):
    quantizer = reference(8).quantizer
    quantizer.save(tmp_path / "scales")
    loaded = Quantizer.load(tmp_path / "scales")
    assert (loaded.n_bits, loaded.scale_dict) == (8, quantizer.scale_dict)


def test_saving_replaces_a_file_only_on_request(tmp_path):
    Quantizer(4).save(tmp_path / "scales")
    with pytest.raises(FileExistsError):
        Quantizer(5).save(tmp_path / "scales")
    assert Quantizer.load(tmp_path / "scales").n_bits == 4
    Quantizer(5).save(tmp_path / "scales", overwrite=True)
    assert Quantizer.load(tmp_path / "scales").n_bits == 5


def test_the_first_format_still_loads():
    loaded = Quantizer.load(GOLDEN)
    assert (loaded.n_bits, loaded.scale_dict) == (4, {"input": (1 / 7, 0), "output": (0.5, -6)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"n_bits": 99}, "not valid"),
        ({"keys": {"x": [0.0, 0]}}, "not valid"),
        ({"keys": {"x": [float("nan"), 0]}}, "not valid"),
        ({"keys": {"x": [1.0]}}, "not valid"),
    ],
)
def test_a_file_with_bad_contents_is_refused(tmp_path, changes, message):
    contents = {"version": 1, "n_bits": 8, "keys": {}} | changes
    (tmp_path / "scales").write_bytes(pack_document("quantizer", contents))
    with pytest.raises(PackError, match=message):
        Quantizer.load(tmp_path / "scales")


def test_a_damaged_or_foreign_file_is_refused(tmp_path):
    for packed in (GOLDEN.read_bytes()[:-3], pack_values([1])):
        (tmp_path / "scales").write_bytes(packed)
        with pytest.raises(PackError, match=r"Cannot load a Quantizer from .*scales"):
            Quantizer.load(tmp_path / "scales")

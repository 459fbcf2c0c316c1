"""Files from before opset 13."""

import itertools

import onnx
import onnx.parser
import onnxruntime
import pytest
import torch

from mpcpack import ConversionError, convert, pack_model, unpack_model

IMAGE = "m (float[1,1,H,W] x) => (float[1,1,A,B] y)"


def parse(text, opset, ir_version=6):
    return onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}]> {text}'
    )


def in_onnxruntime(model, x):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def resizing(opset, mode, height, width, more=""):
    scales = f"1.0, 1.0, {height:f}, {width:f}"
    if opset < 9:
        return parse(f'{IMAGE} {{ y = Upsample <mode="{mode}", scales=[{scales}]> (x) }}', opset)
    call = {9: "Upsample", 10: "Resize"}.get(opset, "Resize") + f' <mode="{mode}"{more}>'
    inputs = "x, s" if opset < 11 else "x, r, s"
    stored = f"<float[4] s = {{{scales}}}" + (">" if opset < 11 else ", float[0] r = {}>")
    return parse(f"{IMAGE} {stored} {{ y = {call} ({inputs}) }}", opset)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset", [7, 8, 9, 10, 11])
def test_old_resizing_agrees_with_onnxruntime(opset, mode):
    x = torch.arange(120.0).reshape(1, 1, 10, 12)
    factors = [1, 1.2, 2, 3] + ([0.6, 0.7, 0.75] if opset >= 10 else [])
    for height, width in itertools.combinations(factors, 2):
        model = resizing(opset, mode, height, width)
        torch.testing.assert_close(convert(model)(x), in_onnxruntime(model, x), atol=1e-4, rtol=0)


def test_old_resizing_survives_packing_and_encryption(encrypted):
    x = torch.arange(4.0).reshape(1, 1, 1, 4)
    for model, expected in [
        (resizing(7, "bilinear", 1, 2), [0, 0.5, 1, 1.5, 2, 2.5, 3, 3]),
        (resizing(10, "nearest", 1, 0.75), [0, 2, 3]),
    ]:
        (output,) = encrypted(unpack_model(pack_model(model)), x)
        assert output.flatten().tolist() == pytest.approx(expected, abs=1e-3)


def test_tensorflows_dropped_resize_mode_converts():
    more = ', coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"'
    model, x = resizing(11, "nearest", 0.75, 1.5, more), torch.rand(1, 1, 8, 6)
    assert convert(model)(x).equal(in_onnxruntime(model, x))


@pytest.mark.parametrize(
    ("call", "formula"),
    [
        ("Mul <broadcast=1, axis=1>", lambda x, w: x * w[:, None, None]),
        ("Sub <broadcast=1, axis=0>", lambda x, w: x - w[:, None, None, None]),
        ("Add <broadcast=1, axis=3>", torch.add),
        ("Div <broadcast=1>", torch.div),
        ("PRelu", torch.prelu),
    ],
)
def test_opset_6_broadcasts_along_its_axis(call, formula):
    text = "m (float[2,2,2,2] x) => (float[2,2,2,2] y) <float[2] w = {2, 5}> { y = %s (x, w) }"
    x = torch.randn(2, 2, 2, 2)
    expected = formula(x, torch.tensor([2.0, 5.0]))
    torch.testing.assert_close(convert(parse(text % call, 6, ir_version=3))(x), expected)


def test_an_ir_3_initializer_need_not_be_an_input():
    model = parse("m (float[2] x) => (float[2] y) <float[2] w = {2, 5}> { y = Mul(x, w) }", 8, 3)
    assert convert(model)(torch.ones(2)).tolist() == [2, 5]
    assert model.ir_version == 3


@pytest.mark.parametrize(
    ("call", "opset", "ir_version", "words"),
    [
        ("ImageScaler <scale=2.0> (x)", 8, 3, "ImageScaler: the operator is not supported"),
        ("Affine(x)", 7, 3, "Affine: the operator is not supported"),
        ("Upsample(x, x)", 11, 6, "Upsample: the operator is not supported"),
        ("Pad <paddings=[1, 1]> (x)", 1, 3, "opset 1 model up to date"),
        ("Relu(x)", 1, 1, "too old"),
        ("Relu(x)", 0, 8, "which opset"),
    ],
)
def test_what_is_too_old_is_refused_in_plain_words(call, opset, ir_version, words):
    with pytest.raises(ConversionError, match=words) as caught:
        convert(parse(f"m (float[2] x) => (float[2] y) {{ y = {call} }}", opset, ir_version))
    assert "Assertion" not in str(caught.value)

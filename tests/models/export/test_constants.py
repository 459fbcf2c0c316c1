"""No learned number is among a converted model's public constants."""

import struct
from types import SimpleNamespace

import crypten
import numpy as np
import onnx.parser
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mpcpack import ConversionError, convert, pack_model
from mpcpack.packing.values import unpack_document
from mpcpack.utils import pytorch_to_onnx

LEARNED = float(np.float32(0.7318264))
X = torch.tensor([[[-2.0, 0.5, 1.5], [0.9, 0.1, 3.0]]])


def learned():
    return torch.tensor(LEARNED)


def assert_hidden(source, expected):
    """What `share_model` announces is the packed model's structure."""
    model = convert(source, X) if isinstance(source, nn.Module) else convert(source)
    structure = unpack_document(pack_model(model), "model")["structure"]
    assert struct.pack("f", LEARNED) not in structure["graph"]
    assert any(weight.data.eq(LEARNED).any() for weight in model.weights().values())
    torch.testing.assert_close(model(X), expected)
    return model


IN_A_CLOSURE = learned()
HELD = {
    "list": (lambda m, x: x * m.kept[0], [learned()]),
    "dict": (lambda m, x: x + m.kept["shift"], {"shift": learned().reshape(1)}),
    "object": (lambda m, x: x * m.kept.gain.exp(), SimpleNamespace(gain=nn.Parameter(learned()))),
    "closure": (lambda m, x: x * IN_A_CLOSURE, None),
    "exponent": (lambda m, x: x.abs() ** m.kept, learned()),
    "bound": (lambda m, x: x.clamp(max=m.kept), learned()),
}


@pytest.mark.parametrize("name", HELD)
def test_a_tensor_is_secret_wherever_the_model_keeps_it(name, model_of, either_exporter, encrypted):
    function, kept = HELD[name]
    original = model_of(function, kept=kept)
    model = assert_hidden(original, original(X))
    torch.testing.assert_close(encrypted(model, X)[0], original(X), rtol=0, atol=0.002)


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda m, x: F.scaled_dot_product_attention(x, x, x, scale=m.kept), learned()),
        (lambda m, x: F.leaky_relu(x, m.kept[0]), [learned()]),
        (lambda m, x: x * float(m.kept[0]), [learned()]),
        (lambda m, x: x * float(np.exp(m.kept.detach())), nn.Parameter(learned())),
        (lambda m, x: x * torch.tensor([m.kept]), learned()),
        (lambda m, x: x * float(m.kept[0]), np.array([LEARNED, 1])),
        (lambda m, x: x * torch.from_numpy(m.kept), np.array(LEARNED, np.float32)),
    ],
    ids=["scale", "slope", "float", "numpy", "new_tensor", "array_item", "from_numpy"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_weight_that_becomes_a_plain_number_is_refused(function, kept, model_of):
    with pytest.raises(ConversionError, match="a weight into a Python value"):
        convert(nn.Sequential(model_of(function, kept=kept)), X)


def test_an_array_of_several_numbers_is_a_weight(model_of):
    table = np.float32([LEARNED, 2, 3])
    original = model_of(lambda m, x: x * torch.from_numpy(m.table), table=table)
    assert_hidden(original, original(X))


def test_python_numbers_stay_public(model_of):
    original = model_of(lambda _, x: (x / np.sqrt(3) * torch.tensor(0.1234567)).clamp(0, 0.7) ** 2)
    assert not convert(original, X).weights()


def parse(body, stored=""):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    return onnx.parser.parse_model(
        f"{header} m (float[1,2,3] x) => (float[] y) {stored} {{{body}}}"
    )


@pytest.mark.parametrize("is_stored", [True, False], ids=["initializer", "constant"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('y = Clip(x, "", k)', X.clamp(max=LEARNED)),
        ("a = Abs(x) y = Pow(a, k)", X.abs() ** LEARNED),
        ("y = Mul(x, k)", X * LEARNED),
    ],
    ids=["bound", "exponent", "factor"],
)
def test_a_files_learned_scalars_are_secret(body, expected, is_stored, encrypted):
    if is_stored:
        source = parse(body, f"<float k = {{{LEARNED}}}>")
    else:
        source = parse(f"k = Constant <value = float {{{LEARNED}}}> () {body}")
    model = assert_hidden(source, expected)
    torch.testing.assert_close(encrypted(model, X)[0], expected, rtol=0, atol=0.002)


def test_a_files_learned_fill_is_secret():
    fill = f"s = Shape(x) k = ConstantOfShape <value = float[1] {{{LEARNED}}}> (s) y = Add(x, k)"
    assert_hidden(parse(fill), X + LEARNED)


def test_a_files_usual_settings_stay_public(model_of, export):
    stored = "<float low = {0}, float high = {6}, float two = {2}>"
    assert not convert(parse("c = Clip(x, low, high) y = Pow(c, two)", stored)).weights()
    typed = model_of(lambda _, x: (x / 255 - 0.485) * 48**-0.5 + 1e-5)
    assert not convert(export(typed, (X,))).weights()


def test_a_kept_tensor_stays_secret_through_standard_onnx(model_of):
    original = model_of(lambda m, x: x.clamp(max=m.kept[0]), kept=[learned()])
    assert_hidden(pytorch_to_onnx(original, X), original(X))


def test_a_saved_encrypted_model_holds_no_plain_weight(model_of, parties2, tmp_path):
    original = model_of(lambda m, x: m.fc(x), fc=nn.Linear(3, 2), unused=nn.Linear(2, 2))

    def save(model):
        path = tmp_path / f"{crypten.communicator.get().get_rank()}.pt"
        shared = crypten.nn.from_pytorch(model, X).encrypt()
        crypten.save(shared, path)
        return path.read_bytes(), shared.decrypt().to_pytorch()

    saved, back = parties2.run(save, original)[0]
    assert not any(x.detach().numpy().tobytes() in saved for x in original.parameters())
    torch.testing.assert_close(back.state_dict(), original.state_dict(), rtol=0, atol=1e-4)

import copy
import dataclasses
import io

import crypten
import pytest
import torch
from torch import nn

import mpcpack
from mpcpack import ConversionError, convert


def assert_all_close(actual, expected, tolerance):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_everyday_models_match_torch_encrypted(everyday, encrypted, world_size):
    assert everyday.model.training
    model = crypten.nn.from_pytorch(everyday.model, everyday.inputs(1)).eval()
    inputs = everyday.inputs(3)
    outputs = encrypted(model, *inputs, world_size=world_size)
    assert_all_close(outputs, everyday.expected(inputs), 0.005)


def test_their_kin_match_torch_plain_and_encrypted(kin, encrypted, flatten):
    model = convert(kin.model.eval(), kin.inputs(1))
    inputs = kin.inputs(3)
    assert_all_close(flatten(model(*inputs)), kin.expected(inputs), 1e-5)
    assert_all_close(encrypted(model, *inputs), kin.expected(inputs), 0.005)


def test_conversion_survives_the_removal_of_torchscript(without_torchscript, encrypted):
    original = nn.Sequential(nn.Conv1d(2, 4, 2), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout(0.5))
    model, x = convert(original, torch.zeros(1, 2, 5)), torch.randn(6, 2, 5)
    assert list(model.weights()) == [n for n in original.state_dict() if "batches" not in n]
    assert_all_close(encrypted(model.eval(), x), [original.eval()(x).detach()], 0.005)
    assert 0.3 < model.train()(x).eq(0).float().mean() < 0.7


@pytest.mark.slow
def test_every_model_converts_without_torchscript(without_torchscript, case, encrypted):
    model, inputs = convert(case.model, case.inputs(1)).eval(), case.inputs(3)
    assert_all_close(encrypted(model, *inputs), case.expected(inputs), 0.005)


def test_the_callers_model_and_torchs_state_are_left_alone(export, capfd):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Softmax(1))
    model[2].eval()
    x = torch.randn(2, 3)
    exported = export(copy.deepcopy(model), (x,))
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    converted = convert(model, x)
    assert torch.equal(torch.get_rng_state(), generator)
    converted(x).square().sum().backward()
    converted.update_parameters(1.0)
    converted.to_pytorch()

    assert [layer.training for layer in model] == [True, True, False, True]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert export(model, (x,)) == exported
    assert capfd.readouterr() == ("", "")


def test_the_result_is_a_graph_with_cryptens_names_and_the_models_mode():
    model = convert(nn.Sequential(nn.Linear(3, 2)), torch.empty(1, 3))
    assert isinstance(model, crypten.nn.Graph)
    assert model.training
    assert not model.encrypted
    assert list(model.state_dict()) == ["0.weight.data", "0.bias.data"]
    assert not convert(nn.ReLU().eval(), torch.empty(1)).training


def test_the_structure_does_not_depend_on_the_weights(case_named, parties2):
    case = case_named("residual")
    inputs = case.inputs(2)

    def with_zeros_elsewhere(model):
        if mpcpack.current_party().rank != 1:
            model.load_state_dict({name: 0 * t for name, t in model.state_dict().items()})
        shared = crypten.nn.from_pytorch(model, inputs).eval().encrypt(src=1)
        return shared(crypten.cryptensor(inputs[0])).get_plain_text()

    assert_all_close(
        parties2.run(with_zeros_elsewhere, case.model)[:1], case.expected(inputs), 0.005
    )


class Standardizing(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("mean", "output", "mask"):
            self.register_buffer(name, torch.randn(3))

    def forward(self, x, mask):
        return (x - x.mean(1, keepdim=True) - self.mean) * self.mask * mask + self.output


def test_weights_may_share_names_with_inputs_and_computed_values(without_torchscript):
    model, x, mask = Standardizing(), torch.randn(2, 3), torch.randn(3)
    torch.testing.assert_close(convert(model, (x, mask))(x, mask=mask), model(x, mask))


def test_a_state_dict_carries_running_statistics():
    trained, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    trained(x + 5)
    model = convert(nn.BatchNorm1d(3), x).eval()
    model.load_state_dict(convert(trained, x).state_dict())
    torch.testing.assert_close(model(x), trained.eval()(x))


def test_a_tied_weight_is_one_parameter(case_named):
    case = case_named("tied")
    assert list(convert(case.model, case.inputs(1)).weights()) == ["embed.weight"]


def test_a_model_survives_copying_and_cryptens_save(case_named, parties2, tmp_path):
    case = case_named("batchnorm1d")
    (x,) = case.inputs(3)

    def copy_save_and_run(model):
        path = tmp_path / f"rank{mpcpack.current_party().rank}.pt"
        crypten.save(copy.deepcopy(model.encrypt()), path)
        loaded = crypten.load(path)
        return loaded(crypten.cryptensor(x)).get_plain_text(), loaded.decrypt()

    output, returned = parties2.run(copy_save_and_run, convert(case.model.eval(), x))[0]
    assert_all_close([output, returned(x)], case.expected([x]) * 2, 0.005)


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    rest: dict


class Structured(nn.Module):
    def forward(self, pair, unused, offset=None, *, gain=1):
        return Scores(pair[0] * gain + offset, {"second": [pair[1], None]})


def test_arguments_and_results_keep_their_names_and_nesting():
    a, b, c = torch.randn(3, 2, 4)
    model = convert(Structured(), ((a, b), a, {"gain": 2, "offset": c}))
    for result in (model((b, c), a, offset=a), model(b, c, a, a)):
        torch.testing.assert_close(result.logits, 2 * b + a)
        assert result[0] is result["logits"]
        torch.testing.assert_close(result.rest, {"second": [c, None]})
    with pytest.raises(TypeError, match="gain was fixed as 2"):
        model((a, b), a, c, gain=3)
    with pytest.raises(TypeError, match=r"takes \(pair, unused, offset, gain\)"):
        model(a)


def test_sequence_length_may_differ_from_the_dummys(case_named):
    case = case_named("encoder_layer")
    x = torch.randn(2, 7, 8)
    model = convert(case.model.eval(), case.inputs(1))
    assert_all_close([model(x)], case.expected([x]), 1e-5)


@pytest.mark.parametrize("settings", [{"bias": False}, {"num_layers": 2, "bidirectional": True}])
def test_an_lstm_may_project_its_state(settings):
    original, x = nn.LSTM(4, 3, proj_size=2, batch_first=True, **settings), torch.randn(3, 2, 4)
    torch.testing.assert_close(convert(original, x[:1])(x), original(x))


def test_a_size_that_tracing_baked_in_is_refused_not_miscomputed(model_of):
    loop = model_of(lambda _, x: sum(x[:, step] for step in range(x.shape[1])))
    model = convert(loop, torch.zeros(1, 3))
    assert model(torch.ones(5, 3)).tolist() == [3] * 5
    with pytest.raises(ValueError, match="axis 1 is baked"):
        model(torch.ones(5, 4))


class Flattening(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def test_len_of_a_tensor_does_not_fix_the_batch_size():
    assert convert(Flattening(), torch.ones(1, 2, 2))(torch.ones(3, 2, 2)).shape == (3, 4)
    assert "len" not in globals()


def test_a_setting_that_the_exporter_drops_is_not_ignored():
    with pytest.raises(ConversionError, match="computes something else"):
        convert(nn.AvgPool2d(2, ceil_mode=True, divisor_override=3), torch.ones(1, 1, 2, 2))


def test_an_attention_mask_given_as_input_is_not_taken_for_the_dummys(model_of):
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval()
    x, causal = torch.randn(2, 3, 4), nn.Transformer.generate_square_subsequent_mask(3)
    model = convert(encoder, (x, causal))
    assert_all_close([model(x, causal.T)], [encoder(x, causal.T).detach()], 1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda m, x: x if x.sum() > 0 else -x,
            "its input into a Python value.*\n.*test_conversion.py",
        ),
        (lambda m, x: x * m.gain.item(), "a weight into a Python value"),
    ],
)
def test_a_secret_is_never_baked_into_the_graph(model_of, function, message):
    with pytest.raises(ConversionError, match=message):
        convert(model_of(function, gain=nn.Parameter(torch.ones(()))), torch.ones(2))


def test_one_error_lists_everything_unsupported_with_its_layer(model_of):
    model = model_of(
        lambda m, x: (m.angles(x), m.block(x), m.picker(x)),
        angles=model_of(lambda _, x: x.atan()),
        block=nn.Sequential(nn.ReLU(), model_of(lambda _, x: torch.lgamma(x))),
        picker=model_of(lambda _, x: x[x > 0]),
    )
    with pytest.raises(ConversionError) as caught:
        convert(model, torch.ones(2, 3))
    lines = str(caught.value).splitlines()
    assert "  Atan: the operator is not supported (in angles)" in lines
    assert "  aten::lgamma: the operator is not supported (in block.1)" in lines
    assert any(
        "NonZero" in line and "must be public" in line and "picker" in line for line in lines
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.Linear(3, 2),), "needs an example input"),
        ((nn.Linear(3, 2), torch.ones(1, 4)), "itself fails on dummy_input.*1x4"),
        ((nn.Linear(3, 2), (torch.ones(3), torch.ones(3))), "itself fails|does not fit"),
        ((nn.Linear(3, 2), torch.ones(3).numpy()), "ndarray"),
        (({"weight": torch.ones(3)},), "Cannot convert a dict"),
        ((nn.LazyLinear(2), torch.ones(3)), "Call it once first"),
        ((nn.Linear(3, 2, device="meta"), torch.ones(3)), "meta device"),
        ((b"",), "not an ONNX model"),
        ((io.BytesIO(b"PK\x03\x04 a zip file"),), "not an ONNX model"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(ConversionError, match=message):
        convert(*arguments)


def test_a_plaintext_model_refuses_secret_input(parties2):
    def forget_to_encrypt(model):
        with pytest.raises(RuntimeError, match=r"Call encrypt\(\) first"):
            model(input=crypten.cryptensor(torch.ones(2)))

    parties2.run(forget_to_encrypt, convert(nn.ReLU(), torch.ones(2)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_float_types_convert(dtype, encrypted):
    model, x = nn.Linear(3, 2).to(dtype), torch.randn(4, 3).to(dtype)
    converted = convert(model, x)
    assert converted.to_pytorch().weight.dtype is dtype
    wide = torch.promote_types(dtype, torch.float32)
    assert_all_close(encrypted(converted, x), [model.to(wide)(x.to(wide)).detach()], 0.001)


def test_results_open_in_the_dtypes_that_torchs_have(model_of, encrypted):
    original = model_of(lambda _, ids, x: (ids + 1, x - 7654321, x.argmax(), x.float() > 0))
    inputs = torch.tensor([40123456789]), torch.tensor([7654321.25], dtype=torch.float64)
    *found, mask = encrypted(convert(original, inputs), *inputs)
    assert_all_close(found, original(*inputs)[:3], 0)
    assert mask.tolist() == [1]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.parametrizations.weight_norm,
        *([torch.jit.script] if hasattr(torch.jit, "script") else []),  # gone in torch 2.16
    ],
)
def test_wrapped_layers_convert(wrap, encrypted):
    model, x = wrap(nn.Linear(3, 2)), torch.randn(4, 3)
    assert_all_close(encrypted(convert(model, x[:1]), x), [model(x).detach()], 0.005)


def test_costs_are_reported_under_the_torch_layers_names(model_of, parties2, encrypted):
    model = model_of(lambda m, x: m.block(x), block=nn.Sequential(nn.Linear(3, 2), nn.ReLU()))
    encrypted(convert(model, torch.ones(1, 3)), torch.ones(1, 3))
    assert {"block.0.Gemm", "block.1.Relu"} <= set(parties2.cost.by_layer)


@pytest.mark.parametrize("function", [torch.rsqrt, lambda x: 1 / x.sqrt()])
def test_an_inverse_root_is_one_step(function, model_of):
    x = torch.tensor([[1e-3, 0.5, 4e4]])
    converted = convert(model_of(lambda _, x: function(x)), x)
    operators = [step.op for step in converted.program.steps]
    assert "Pow" in operators
    assert not {"Sqrt", "Div", "Reciprocal"}.intersection(operators)
    torch.testing.assert_close(converted(x), x.rsqrt())
    assert not converted.weights()

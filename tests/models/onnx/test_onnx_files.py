import crypten
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from torch import nn

from mpcpack import ConversionError, convert, pack_model, unpack_model, utils


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')


def in_onnxruntime(model, *inputs):
    session = onnxruntime.InferenceSession(model)
    feeds = {e.name: x.numpy() for e, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feeds)]


@pytest.mark.parametrize("opset", [11, 13, 17, 20])
def test_torchscript_exports_convert_at_each_opset(opset, export, encrypted):
    model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.LayerNorm(6), nn.Softmax(-1)).eval()
    x = torch.randn(3, 2, 4)
    (output,) = encrypted(convert(export(model, (x,), opset_version=opset)), x)
    torch.testing.assert_close(output, model(x), rtol=0, atol=0.002)


def test_a_dynamo_export_with_external_data_converts_from_its_path(export, encrypted, tmp_path):
    model, x = nn.Sequential(nn.Linear(40, 40), nn.GroupNorm(2, 40)).eval(), torch.randn(3, 40)
    path = export(
        model, (x,), tmp_path / "m.onnx", dynamo=True, opset_version=21, external_data=True
    )
    with path.open("rb") as file:
        for source in (path, str(path), file):
            torch.testing.assert_close(
                encrypted(convert(source), x)[0], model(x), rtol=0, atol=0.002
            )
    with pytest.raises(ConversionError, match="path, not its bytes"):
        convert(path.read_bytes())
    (tmp_path / "m.onnx.data").unlink()
    with pytest.raises(ConversionError, match="external data"):
        convert(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"opset_version": 14}, {"dynamo": True, "opset_version": 21}], ids=str
)
def test_everyday_models_convert_from_files(everyday, options, export, encrypted, tmp_path):
    inputs = everyday.inputs(2)
    path = export(nn.Sequential(everyday.model).eval(), inputs, tmp_path / "m.onnx", **options)
    outputs = encrypted(convert(path), *inputs)
    torch.testing.assert_close(outputs, everyday.expected(inputs), rtol=0, atol=0.005)


@pytest.mark.parametrize("name", ["dropout", "residual", "tied", "lstm", "global_pools"])
def test_pytorch_to_onnx_gives_standard_onnx_that_converts_back(name, case_named, flatten):
    case = case_named(name)
    exported, inputs = utils.pytorch_to_onnx(case.model.eval(), case.inputs(1)), case.inputs(3)
    onnx.checker.check_model(exported)
    torch.testing.assert_close(in_onnxruntime(exported, *inputs), case.expected(inputs))
    model = utils.onnx_to_crypten(exported)
    torch.testing.assert_close(flatten(model(*inputs)), case.expected(inputs))
    assert set(model.weights()) <= set(case.model.state_dict())


def test_pytorch_to_onnx_keeps_the_training_mode():
    assert utils.onnx_to_crypten(utils.pytorch_to_onnx(nn.Linear(2, 2), torch.ones(1, 2))).training


def test_equal_weights_that_the_exporter_merged_train_apart(export):
    fresh = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)).eval()
    model = crypten.nn.from_onnx(export(fresh, (torch.ones(2, 3),)))
    assert sorted(model.weights()) == sorted(n for n in fresh.state_dict() if "batches" not in n)
    assert len(list(model.parameters())) == 4


def test_unsupported_operators_attributes_and_settings_are_listed_together():
    model = parse("""m (float[2] x) => (float[2] y) {
        [first] a = Atan(x)
        [second] b = Relu <flavour = 1> (a)
        [third] c = Gelu <approximate = "sigmoid"> (b)
        [fourth] d = com.example.Mystery(c)
        [fifth] y = Atan(d)
    }""")
    with pytest.raises(ConversionError) as caught:
        convert(model.SerializeToString())
    assert str(caught.value).splitlines()[1:-1] == [
        "  Atan: the operator is not supported (in first, fifth)",
        "  Relu: the attribute flavour is not supported (in second)",
        "  Gelu: approximate='sigmoid' is not supported (in third)",
        "  com.example::Mystery: the operator is not supported (in fourth)",
    ]


def test_an_if_on_a_shape_runs_one_branch_and_survives_packing(encrypted):
    model = parse("""m (float[N] x) => (float[N] y) <int64 two = {2}> {
        size = Size(x)
        small = Less(size, two)
        y = If(small) <
            then_branch = a () => (float[N] z) <float[1] w = {3}> { z = Mul(x, w) },
            else_branch = b () => (float[N] z) <float[2] w = {5, 7}> { z = Add(x, w) }>
    }""").SerializeToString()
    for x in (torch.ones(1), torch.ones(2)):
        outputs = encrypted(unpack_model(pack_model(model)), x)
        torch.testing.assert_close(outputs, in_onnxruntime(model, x))


def test_a_shape_input_must_be_passed_in_the_clear(parties2):
    def reshape(model):
        x = crypten.cryptensor(torch.ones(4))
        assert model.encrypt()(x, torch.tensor([2, 2])).shape == (2, 2)
        with pytest.raises(ConversionError, match="needs its shape in the clear"):
            model(x, crypten.cryptensor(torch.tensor([2, 2])))

    graph = parse("m (float[4] x, int64[2] s) => (float[A,B] y) { y = Reshape(x, s) }")
    parties2.run(reshape, convert(graph))


def test_a_batch_size_baked_into_a_file_is_refused_not_mangled():
    model = convert(
        parse("m (float[1,2,2] x) => (float[1,4] y) <int64[2] s = {1, -1}> { y = Reshape(x, s) }")
    )
    assert model(torch.ones(1, 2, 2)).shape == (1, 4)
    with pytest.raises(ValueError, match="axis 0 is baked"):
        model(torch.ones(3, 2, 2))


def test_local_functions_are_inlined():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18, "local": 1]>
        m (float[2] x) => (float[2] y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }""")
    np.testing.assert_array_equal(convert(model)(torch.ones(2)), [2, 2])


@pytest.mark.parametrize("last", ["Relu", "local.F0"], ids=["doubling", "recursive"])
def test_local_functions_that_never_end_are_refused(last):
    callees = [*(f"local.F{depth}" for depth in range(1, 40)), last]
    functions = "".join(
        f'<domain: "local", opset_import: ["": 18, "local": 1]> '
        f"F{depth} (a) => (c) {{ b = {callee}(a) c = {callee}(b) }}"
        for depth, callee in enumerate(callees)
    )
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18, "local": 1]>
        m (float[2] x) => (float[2] y) {{ y = local.F0(x) }} {functions}""")
    with pytest.raises(ConversionError, match="call themselves, or unfold"):
        convert(model)


def test_a_name_that_is_reused_means_its_latest_value():
    body = "x = Neg(x) y = Relu(x) y = Add(y, x) y_1 = Mul(y, w) w = Neg(w) y = Add(y_1, w)"
    model = convert(parse(f"m (float[2] x) => (float[2] y) <float w = {{3}}> {{ {body} }}"))
    assert model(torch.tensor([1.0, -2])).tolist() == [-6, 9]

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from mpcpack.weights.declassifying import declassify

f32 = np.float32


def reasons(report):
    return {each.name: each.reason for each in report.kept}


def test_use_decides_and_size_does_not(build, normal, declassified):
    shape = [1] * 11 + [2]
    model = build(
        f"""g (float[3,2] x) => (float{shape} y) {{
            a = Add(x, bias)
            b, c = Split(a, sizes)
            d = Gather(c, picks)
            e = Where(mask, d, b)
            f = Mul(e, gain)
            h = Add(f, one_bias)
            y = Reshape(h, shape)
        }}""",
        bias=normal(2),
        sizes=[1, 2],
        picks=[1],
        mask=[True, False],
        gain=f32(0.37),
        one_bias=f32([0.5]),
        shape=shape,
        unused=normal(3),
    )
    report, _ = declassified(model)
    assert set(report.randomised) == {"bias", "gain", "one_bias", "unused"}
    assert reasons(report) == {
        "sizes": "split sizes of Split",
        "picks": "indices of Gather",
        "mask": "mask of Where",
        "shape": "shape of Reshape",
    }


def test_floats_that_end_up_in_a_shape_stay(build, declassified):
    model = build(
        """g (float[1,1,4,4] x) => (float[1,1,?,?] y) {
            shape = Shape(x)
            floats = Cast<to=1>(shape)
            scaled = Mul(floats, factors)
            sizes = Cast<to=7>(scaled)
            bigger = Resize(x, "", "", sizes)
            y = Resize(bigger, "", scales)
        }""",
        factors=f32([1, 1, 1.7521, 2.2513]),
        scales=f32([1, 1, 1.5, 2.5]),
    )
    assert not declassified(model)[0].randomised


def test_weights_do_not_become_indices_through_a_later_argmax(build, normal, declassified):
    model = build(
        """g (int64[2] ids) => (float[2,3] y) {
            shifted = Add(ids, offsets)
            rows = Gather(table, shifted)
            biased = Add(rows, bias)
            best = ArgMax<axis=1, keepdims=0>(biased)
            magnitudes = Abs(codebook)
            large = Greater(magnitudes, zero)
            pruned = Where(large, codebook, zero)
            y = Gather(pruned, best)
        }""",
        offsets=[3, 0],
        table=normal(5, 3),
        bias=normal(3),
        codebook=normal(3, 3),
        zero=f32(0),
    )
    assert set(declassified(model)[0].randomised) == {"table", "bias", "codebook"}


@pytest.mark.parametrize("blocked", [-np.inf, np.finfo(f32).min, -1e4, -100])
def test_float_masks_stay_but_fresh_ones_and_zeros_do_not(build, declassified, blocked):
    model = build(
        """g (float[3,3] x) => (float[3,3] y) {
            a = Mul(x, keep)
            b = Add(a, causal)
            c = Softmax(b)
            d = Mul(c, ones)
            e = Add(d, zeros)
            y = MatMul(e, identity)
        }""",
        keep=np.tri(3, dtype=f32),
        causal=np.triu(np.full((3, 3), blocked, f32), 1),
        ones=np.ones(3, f32),
        zeros=np.zeros(3, f32),
        identity=np.eye(3, dtype=f32),
    )
    assert reasons(declassified(model)[0]) == {"keep": "mask", "causal": "mask"}


def test_settings_stay_unless_they_look_learned(build, declassified):
    model = build(
        """g (float[3] x) => (float[3] y) {
            a = Clip(x, low, learned_high)
            b = Pow(a, cube)
            c = Add(b, epsilon)
            y = Div(c, root_two)
        }""",
        low=f32(-1.5),
        learned_high=f32(5.8312),
        cube=f32(3),
        epsilon=f32(1e-5),
        root_two=f32(2**0.5),
    )
    assert declassified(model)[0].randomised == ("learned_high",)


def test_a_tensor_with_both_uses_is_flagged(build, declassified):
    model = build(
        """g (float[2] x) => (float[?] y, float z) {
            y = Resize(x, "", both)
            column = Reshape(both, first)
            part = Slice(x, zero, first)
            z = MatMul(part, column)
        }""",
        both=f32([2.5]),
        zero=[0],
        first=[1],
    )
    assert "ALSO USED AS A WEIGHT" in reasons(declassified(model)[0])["both"]


def test_constants_in_every_form_and_in_nested_subgraphs(build, normal, declassified):
    model = build(
        """g (float[2] x) => (float[2] y) {
            trips = Constant<value_int=3>()
            go = Constant<value=bool {1}>()
            y = Loop(trips, go, start) <body = body (int64 i, bool on, float[2] state)
                                                    => (bool next, float[2] new) {
                next = Identity(on)
                scalar = Constant<value_float=0.7312>()
                scaled = Mul(state, scalar)
                new = If(on) <
                    then_branch = yes () => (float[2] t) <float[2] inner = {0.1234, -0.4321}> {
                        sum = Add(x, inner)
                        t = Mul(sum, scaled)
                    },
                    else_branch = no () => (float[2] e) {
                        listed = Constant<value_floats=[0.9876, -0.6789]>()
                        shape = Constant<value_ints=[2]>()
                        product = Mul(listed, outer)
                        e = Reshape(product, shape)
                    }>
            }>
        }""",
        start=normal(2),
        outer=normal(2),
    )
    report, result = declassified(model)
    assert set(reasons(report)) == {"trips", "go", "shape"}
    for secret in f32([0.7312, 0.1234, -0.4321, 0.9876, -0.6789]):
        assert secret.tobytes() in model.SerializeToString()
        assert secret.tobytes() not in result.SerializeToString()


def test_each_call_of_a_function_is_followed_apart(build, normal, declassified):
    model = build(
        """g (float[2] x) => (float[1,2] y) {
            w = local.Same(weight)
            s = local.Same(shape)
            a = local.Affine<bias = float[2] {0.1234, -0.4321}>(x, w)
            b = local.Affine(a, w)
            y = Reshape(b, s)
        }
        <domain: "local", opset_import: ["": 21]>
        Same (a) => (b) { b = Identity(a) }
        <domain: "local", opset_import: ["": 21]>
        Affine <bias: tensor = float[2] {0.9876, -0.6789}, slope: float = 0.25> (a, w) => (b) {
            shift = Constant<value: tensor = @bias>()
            gain = Constant<value = float[2] {0.7312, 0.2137}>()
            c = Mul(a, w)
            d = Add(c, shift)
            e = Mul(d, gain)
            b = LeakyRelu<alpha: float = @slope>(e)
        }""",
        weight=normal(2),
        shape=[1, 2],
    )
    report, result = declassified(model)
    assert set(reasons(report)) == {"shape", "Affine.slope"}
    for secret in f32([0.1234, 0.9876, 0.7312]):
        assert secret.tobytes() in model.SerializeToString()
        assert secret.tobytes() not in result.SerializeToString()


@pytest.mark.parametrize("place", ["initializer", "constant"])
def test_sparse_tensors_keep_their_pattern_only(build, normal, tmp_path, place):
    model = build("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    values, indices = normal(3), numpy_helper.from_array(np.array([0, 2, 5]))
    sparse = helper.make_sparse_tensor(numpy_helper.from_array(values, "w"), indices, [2, 3])
    if place == "initializer":
        model.graph.sparse_initializer.append(sparse)
    else:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    onnx.save(model, tmp_path / "in")
    report = declassify(tmp_path / "in", tmp_path / "out")
    onnx.checker.check_model(tmp_path / "out")
    stored = (tmp_path / "out").read_bytes()
    assert reasons(report) == {"w": "indices of a sparse tensor"}
    assert indices.raw_data in stored
    assert not any(value.tobytes() in stored for value in values)


def test_quantized_weights_biases_and_ranges_are_replaced(build, normal, declassified):
    model = build(
        """g (float[1,4] x) => (float[1,1] y) {
            q = QuantizeLinear(x, scale, zero_point)
            product = MatMulInteger(q, w, zero_point, neutral)
            biased = Add(product, bias)
            a = Cast<to=1>(biased)
            v = DequantizeLinear(packed, scale)
            b = Mul(a, v)
            cast = Cast<to=1>(plain)
            c = Mul(b, cast)
            y = ReduceSum(c)
        }""",
        scale=f32(0.0123),
        zero_point=np.uint8(117),
        w=(normal(4, 1) * 40).astype(np.int8),
        neutral=np.int8(0),
        bias=np.int32([1234]),
        packed=np.array([-7, 3, 0, 5, 1]).astype(
            helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
        ),
        plain=(normal(5) * 40).astype(np.int8),
    )
    assert reasons(declassified(model)[0]) == {"neutral": "neutral zero point"}


def test_unknown_operators_lose_their_floats_and_keep_their_indices(build, normal, declassified):
    model = build(
        """g (float[2,4] x) => (float[1,2,4] y) {
            a = com.microsoft.BiasGelu(x, bias)
            y = com.microsoft.ExpandDims(a, axis)
        }""",
        bias=normal(4),
        axis=np.int32(0),
    )
    report, _ = declassified(model)
    assert reasons(report) == {"axis": "integers for ExpandDims, an unknown operator"}


def test_classical_models_lose_the_weights_in_their_attributes(build, declassified):
    model = build(
        """g (float[1,2] x) => (float[1,1] y) {
            s = ai.onnx.ml.Scaler<offset=[0.1234, 3.21], scale=[0.5678, 8.76]>(x)
            y = ai.onnx.ml.LinearRegressor<coefficients=[0.9876, -6.7], intercepts=[0.7312]>(s)
        }"""
    )
    stored = declassified(model)[1].SerializeToString()
    assert not any(each.tobytes() in stored for each in f32([0.1234, 0.5678, 0.9876, 0.7312]))


def test_variances_are_positive_even_when_written_out(build, normal, declassified):
    model = build(
        """g (float[1,50,1] x) => (float[1,50,50] y) {
            a = BatchNormalization(x, gain, gain, gain, variance)
            root = Sqrt(spelled_out)
            y = Div(a, root)
        }""",
        gain=normal(50),
        variance=normal(50),
        spelled_out=np.maximum(normal(50), 0),
    )
    for tensor in declassified(model)[1].graph.initializer[1:]:
        assert (numpy_helper.to_array(tensor) > 0).all()


def test_a_learned_bound_is_not_taken_for_round_in_half_precision(build, declassified):
    model = build(
        "g (float16[2] x) => (float16[2] y) { a = Clip(x, tenth, learned) y = Pow(a, power) }",
        tenth=np.float16(0.1),
        learned=np.float16(5.8291),
        power=np.float16(1.25),
    )
    assert declassified(model)[0].randomised == ("learned",)


@pytest.mark.parametrize(
    ("dtype", "layer"),
    [
        (f32, "w = Mul(bits, scale) y = MatMul(x, w)"),
        (f32, "a = Mul(bits, two) b = Sub(a, scale) w = Transpose(b) y = Gemm(x, w)"),
        (f32, "a = Greater(bits, scale) w = Where(a, scale, two) y = MatMul(x, w)"),
        (f32, "w = Mul(bits, scale) y = com.microsoft.FusedMatMul(x, w)"),
        (f32, "w = Mul(bits, scale) ids = ArgMax<axis=1, keepdims=0>(x) y = Gather(w, ids)"),
        (np.uint8, "ids = ArgMax<axis=1, keepdims=0>(x) a = Gather(bits, ids) y = Cast<to=1>(a)"),
        (np.int64, "a = Cast<to=1>(bits) w = Div(a, two) y = MatMul(x, w)"),
        (np.int64, "w = Gather(palette, bits) y = MatMul(x, w)"),
        (bool, "a = Cast<to=1>(bits) w = Mul(a, scale) y = MatMul(x, w)"),
        (bool, "w = Where(bits, scale, two) y = MatMul(x, w)"),
    ],
)
def test_binary_weights_are_no_mask_however_they_reach_their_layer(
    build, normal, declassified, dtype, layer
):
    model = build(
        f"g (float[2,8] x) => (float[2,8] y) {{ {layer} }}",
        bits=(normal(8, 8) > 0).astype(dtype),
        scale=f32(0.37),
        two=f32(2),
        palette=normal(2),
    )
    assert "bits" in declassified(model)[0].randomised


def test_a_scaled_mask_and_the_order_of_a_weights_rows_stay(build, normal, declassified):
    model = build(
        """g (float[3,3] x) => (float[3,3] y) {
            hiding = Mul(causal, huge)
            scores = Add(x, hiding)
            a = Softmax(scores)
            w = Gather(weight, order)
            y = MatMul(a, w)
        }""",
        causal=1 - np.tri(3, dtype=f32),
        huge=f32(-1e4),
        weight=normal(3, 3),
        order=[2, 0, 1],
    )
    assert declassified(model)[0].randomised == ("weight",)


def test_a_table_of_masks_that_ends_in_a_condition_stays(build, declassified):
    model = build(
        """g (int64[2] ids) => (float[2,3] y) {
            rows = Gather(allowed, ids)
            y = Where(rows, zero, huge)
        }""",
        allowed=np.tri(3, dtype=bool),
        zero=f32(0),
        huge=f32(-1e4),
    )
    assert "allowed" in reasons(declassified(model)[0])


def test_a_custom_operators_attributes_are_replaced_or_listed(build, normal, tmp_path):
    model, blob, floats = build("g (float[2] x) => (float[2] y) {}"), normal(9), normal(4)
    attributes = {"engine": blob.tobytes(), "taps": floats.tolist(), "mode": "fast", "axes": [1]}
    model.graph.node.append(helper.make_node("Own", ["x"], ["y"], domain="local", **attributes))
    onnx.save(model, tmp_path / "in")
    report = declassify(tmp_path / "in", tmp_path / "out")
    assert not any(each.tobytes() in (tmp_path / "out").read_bytes() for each in (*blob, *floats))
    assert set(reasons(report)) == {"y.mode", "y.axes"}

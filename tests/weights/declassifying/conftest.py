import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

from mpcpack.weights.declassifying import declassify

HEADER = '<ir_version: 10, opset_import: ["": 21, "local": 1, "ai.onnx.ml": 3, "com.microsoft": 1]>'


def _run(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    types = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}
    feeds = {each.name: np.ones(each.shape, types[each.type]) for each in session.get_inputs()}
    return session.run(None, feeds)


@pytest.fixture
def build():
    """Makes a model from ONNX's text syntax. Keyword arguments become initializers."""

    def make(text, **initializers):
        model = onnx.parser.parse_model(HEADER + text)
        for name, values in initializers.items():
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return model

    return make


@pytest.fixture
def normal():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape, np.float32)


@pytest.fixture
def assert_runs_alike():
    def check(path, out):
        onnx.checker.check_model(out, full_check=True)
        for before, after in zip(_run(path), _run(out), strict=True):
            assert before.shape == after.shape
            assert np.isfinite(after).all()

    return check


@pytest.fixture
def declassified(tmp_path, assert_runs_alike):
    """Gives the report and the new model, having checked both against the two files."""

    def run(model):
        path, out = tmp_path / "model.onnx", tmp_path / "out.onnx"
        onnx.save(model, path)
        report = declassify(path, out, seed=0)
        assert_runs_alike(path, out)
        result = onnx.load(out)
        for old, new in zip(model.graph.initializer, result.graph.initializer, strict=True):
            assert (old.dims, old.data_type) == (new.dims, new.data_type)
            same = np.array_equal(numpy_helper.to_array(old), numpy_helper.to_array(new))
            assert same != (old.name in report.randomised), old.name
        return report, result

    return run

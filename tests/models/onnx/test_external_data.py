import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import numpy_helper

from mpcpack import ConversionError, convert


def save_with_data(model_file, data_file, location="m.data"):
    """Two tensors in one file, with no lengths."""
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        m (float[2] x) => (float[2] y) { h = Mul(x, w) y = Add(h, b) }""")
    for name, offset in [("w", 0), ("b", 8)]:
        tensor = numpy_helper.from_array(np.zeros(2, np.float32), name)
        onnx.external_data_helper.set_external_data(tensor, location, offset)
        tensor.ClearField("raw_data")
        model.graph.initializer.append(tensor)
    for path, content in [
        (model_file, model.SerializeToString()),
        (data_file, np.float32([2, 3, 10, 20]).tobytes()),
    ]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/4f"])
def test_external_data_is_read_through_a_hub_caches_links(tmp_path, store):
    snapshot = tmp_path / "models--a--b/snapshots/main/onnx"
    snapshot.mkdir(parents=True)
    blobs = {"m.onnx": tmp_path / "models--a--b/blobs/1", "m.data": tmp_path / store / "2"}
    save_with_data(*blobs.values())
    for name, blob in blobs.items():
        (snapshot / name).symlink_to(blob)
    assert convert(snapshot / "m.onnx")(torch.ones(2)).tolist() == [12, 23]


@pytest.mark.parametrize(
    ("location", "words"), [("m.data", "leads away"), ("../private", "outside the model's folder")]
)
def test_external_data_cannot_name_a_file_elsewhere(tmp_path, location, words):
    save_with_data(tmp_path / "download/m.onnx", tmp_path / "private", location)
    (tmp_path / "download/m.data").symlink_to(tmp_path / "private")
    with pytest.raises(ConversionError, match=words):
        convert(tmp_path / "download/m.onnx")


def test_truncated_external_data_is_refused(tmp_path):
    save_with_data(tmp_path / "m.onnx", tmp_path / "m.data")
    (tmp_path / "m.data").write_bytes(bytes(15))
    with pytest.raises(ConversionError, match="truncated"):
        convert(tmp_path / "m.onnx")

import io
import pickle

import crypten
import numpy as np
import pytest
import torch
from torch import nn


class Settings:
    def __init__(self):
        self.rate = 0.5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 3), nn.Linear(3, 3))
        self.module[2].weight = self.module[1].weight

    def forward(self, x):
        return self.module(x)


def saved(*values, **options):
    file = io.BytesIO()
    for value in values:
        torch.save(value, file, _use_new_zipfile_serialization=False, **options)
    file.seek(0)
    return file


def test_tensors_and_models_load_one_after_another():
    model, x = Net(), torch.arange(6.0).reshape(3, 2)
    file = saved({"row": x[1], "all": x, "none": torch.ones(0), "ids": torch.arange(3)}, model)
    tensors, loaded = crypten.load(file), crypten.load(file, map_location="cpu")
    assert (tensors["row"].tolist(), tensors["ids"].tolist()) == ([2, 3], [0, 1, 2])
    assert type(loaded) is Net and loaded(x).equal(model(x))
    assert loaded.module[2].weight is loaded.module[1].weight


def test_a_registered_class_and_shares_load_between_parties(warm, tmp_path):
    def party():
        model = crypten.load_from_party(tmp_path / "net.pt", model_class=Net, src=1)
        shares = crypten.load(saved(crypten.cryptensor(torch.ones(2))))
        return type(model).__name__, shares.get_plain_text().tolist()

    (tmp_path / "net.pt").write_bytes(saved(Net()).read())
    assert warm(2).run(party) == [("Net", [1, 1])] * 2


def test_another_class_is_refused_by_name():
    with pytest.raises(pickle.UnpicklingError, match=r"Settings.*register_safe_class"):
        crypten.load(saved(Settings()))


@pytest.mark.parametrize("is_zip", [False, True])
def test_another_pickle_protocol_loads(tmp_path, is_zip):
    file = tmp_path / "a.pt"
    torch.save(torch.ones(2), file, pickle_protocol=4, _use_new_zipfile_serialization=is_zip)
    assert crypten.load(file).tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_archive_is_not_run(tmp_path):
    torch.jit.save(torch.jit.trace(nn.ReLU(), torch.ones(1)), tmp_path / "a.pt")
    with pytest.raises(pickle.UnpicklingError, match="refers to __torch__"):
        crypten.load(tmp_path / "a.pt")


def test_a_tensor_whose_data_is_left_out_is_refused():
    data = saved(torch.ones(1000)).read()
    listing = data.rindex(b"\x80\x02]")
    with pytest.raises(pickle.UnpicklingError, match="no data in the file"):
        crypten.load(io.BytesIO(data[:listing] + pickle.dumps([], 2)))


@pytest.mark.parametrize(
    "write",
    [
        lambda file: file.write(b"age,income\n31,45000\n"),
        lambda file: None,
        lambda file: np.save(file, np.ones(3)),
        lambda file: np.savez(file, np.ones(3)),
        lambda file: pickle.dump([1, 2], file),
        lambda file: file.write(saved(torch.ones(2)).read(150)),
    ],
    ids=["csv", "empty", "npy", "npz", "pickle", "truncated"],
)
def test_a_file_of_another_format_is_told_to_use_load_closure(tmp_path, write):
    with open(tmp_path / "a.data", "wb") as file:
        write(file)
    with pytest.raises(pickle.UnpicklingError, match=r"(?s)a.data is not a torch file.*closure="):
        crypten.load(tmp_path / "a.data")


def test_the_closure_that_the_error_shows_reads_a_csv_file(warm, tmp_path):
    def party():
        with pytest.raises(pickle.UnpicklingError) as caught:
            crypten.load(tmp_path / "a.csv")
        closure = eval(
            str(caught.value).partition("load_closure=")[2], {"torch": torch, "numpy": np}
        )
        return crypten.load_from_party(tmp_path / "a.csv", load_closure=closure).get_plain_text()

    (tmp_path / "a.csv").write_text("1,2\n3,4\n")
    assert warm(2).run(party)[1].tolist() == [[1, 2], [3, 4]]

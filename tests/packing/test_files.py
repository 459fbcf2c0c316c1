import os
from functools import partial

import pytest

from mpcpack.packing.files import atomic_output, atomic_write

atomic_folder = partial(atomic_output, is_folder=True)


@pytest.mark.parametrize("write", [atomic_write, atomic_folder])
def test_a_pipe_is_never_replaced(tmp_path, write):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with pytest.raises(FileExistsError, match="device, pipe"), write(pipe, overwrite=True):
        pass
    assert pipe.is_fifo()


def test_contents_reach_the_disk_before_the_name_and_the_name_before_the_end(tmp_path, monkeypatch):
    out, synced = tmp_path / "out", {}
    monkeypatch.setattr(os, "fsync", lambda fd: synced.update({os.fstat(fd).st_ino: out.exists()}))
    with atomic_folder(out, overwrite=False) as folder:
        (folder / "inner").mkdir()
        (folder / "inner/file").write_text("x")
    contents = {path.stat().st_ino: False for path in (out, out / "inner", out / "inner/file")}
    assert synced == {**contents, tmp_path.stat().st_ino: True}
    assert list(tmp_path.iterdir()) == [out]

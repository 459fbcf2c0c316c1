import os

import pytest

from mpcpack.packing.files import atomic_write
from mpcpack.weights.outputs import atomic_folder


@pytest.mark.parametrize("write", [atomic_write, atomic_folder])
def test_a_pipe_is_never_replaced(tmp_path, write):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with pytest.raises(FileExistsError, match="device, pipe"), write(pipe, overwrite=True):
        pass
    assert pipe.is_fifo()

import concurrent.futures
import os
import runpy

import crypten
import pytest
import torch
from cloudpickle import cloudpickle

from mpcpack.compat.fast.submodules import named_in


@pytest.mark.parametrize(
    "function",
    [
        lambda: torch.nn.functional.relu(crypten.mpc.primitives.beaver),
        lambda: (concurrent.futures.process, os.path),
        lambda: (torch.utils.data, torch.cuda.nothing),
    ],
)
def test_it_finds_what_cloudpickles_own_search_does(function):
    assert cloudpickle._find_imported_submodules is named_in
    original = runpy.run_path(cloudpickle.__file__)["_find_imported_submodules"]
    values = [torch, crypten, concurrent, os, 3]
    found = set(named_in(function.__code__, values))
    assert found
    assert found == set(original(function.__code__, values))

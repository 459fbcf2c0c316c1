"""The copy-free path, and documents."""

import mmap
import pickle

import crypten
import numpy as np
import pytest
import torch

from mpcpack import PackError, pack_values, unpack_values
from mpcpack.packing.values import (
    document_kind,
    pack_chunks,
    pack_document,
    unpack_buffer,
    unpack_document,
)


def mixed():
    odd = torch.ones(70_001, dtype=torch.uint8)
    return [odd, torch.rand(20_001), np.arange(10_001.0), torch.rand(9_000, dtype=torch.cdouble)]


def inside(value, buffer):
    return np.shares_memory(np.asarray(value), np.frombuffer(buffer, np.uint8))


def test_chunks_are_views_that_join_to_the_packed_bytes():
    values = mixed()
    chunks = pack_chunks(values, pickler=pickle.dumps)
    assert b"".join(chunks) == pack_values(values)
    assert all(memoryview(chunk).nbytes == len(chunk) for chunk in chunks)
    assert all(any(inside(value, chunk) for chunk in chunks) for value in values)


def test_large_results_equal_their_joined_chunks():
    values = [b"x" * 5_000_001, torch.arange(1000)]
    assert pack_values(values) == b"".join(pack_chunks(values))


def in_mmap(packed):
    buffer = mmap.mmap(-1, len(packed))
    buffer.write(packed)
    return buffer


@pytest.mark.parametrize("hold", [bytearray, in_mmap, lambda b: np.frombuffer(b, np.uint8).copy()])
def test_large_tensors_are_views_and_tiny_ones_copies(hold, assert_same):
    values = [*mixed(), torch.ones(3)]
    buffer = hold(pack_values(values))
    back = unpack_buffer(buffer, unpickler=pickle.loads)
    assert_same(back, values)
    assert [inside(value, buffer) for value in back] == [True, True, True, True, False]


def test_misaligned_and_read_only_buffers_are_copied_from():
    packed = pack_values(torch.arange(50_000.0))
    for buffer in (packed, memoryview(bytearray(b"\0" + packed))[1:]):
        tensor = unpack_buffer(buffer)
        assert tensor[-1] == 49_999 and not inside(tensor, buffer)


def test_a_view_keeps_its_buffer_alive():
    buffer = in_mmap(pack_values(torch.ones(50_000, requires_grad=True)))
    tensor = unpack_buffer(buffer)
    with pytest.raises(BufferError):
        buffer.close()
    tensor.sum().backward()
    assert tensor.grad.sum() == 50_000


def test_with_a_pickler_a_model_travels_whole():
    model, inputs = crypten.nn.Linear(2, 1), torch.rand(3, 2)
    buffer = bytearray().join(pack_chunks({"model": model}, pickler=pickle.dumps))
    assert torch.equal(
        unpack_buffer(buffer, unpickler=pickle.loads)["model"](inputs), model(inputs)
    )
    model.encrypted = True
    with pytest.raises(TypeError, match="encrypted model"):
        pack_chunks(model, pickler=pickle.dumps)


def test_a_document_is_read_only_as_its_own_kind():
    packed = pack_document("model", {"a": 1})
    assert (document_kind(packed), unpack_document(packed, "model")) == ("model", {"a": 1})
    with pytest.raises(PackError, match="'model', not 'shares'"):
        unpack_document(packed, "shares")
    with pytest.raises(PackError, match="unpack_model"):
        unpack_values(packed)


def test_a_document_never_holds_a_pickle(forge):
    with pytest.raises(TypeError, match="Cannot store object"):
        pack_document("model", [object()])
    packed = forge(["pickled", 0, "int", ["object", 0]], [pickle.dumps([1])], kind="model")
    with pytest.raises(PackError, match="pickled"):
        unpack_document(packed, "model")

import json
import struct
import warnings

import numpy as np
import pytest
import torch
import xxhash


def _raw(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""


def _assert_same_tensor(actual, expected):
    for field in ("dtype", "shape", "layout", "requires_grad"):
        assert getattr(actual, field) == getattr(expected, field)
    if expected.is_quantized:
        assert actual.qscheme() == expected.qscheme()
        assert torch.equal(actual.int_repr(), expected.int_repr())
        assert torch.equal(actual.dequantize(), expected.dequantize())
    elif expected.layout != torch.strided:
        assert torch.equal(actual.to_dense(), expected.to_dense())
        assert actual._nnz() == expected._nnz()
        assert not expected.is_sparse or actual.is_coalesced() == expected.is_coalesced()
    else:
        assert _raw(actual) == _raw(expected)


def _assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _assert_same_tensor(actual, expected)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, dict):
        _assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            _assert_same(one, other)
    elif isinstance(expected, float | complex):
        bits = [struct.pack("dd", value.real, value.imag) for value in (actual, expected)]
        assert bits[0] == bits[1]
    else:
        assert actual == expected


@pytest.fixture(scope="session")
def assert_same():
    """Compares two values type for type and bit for bit."""
    return _assert_same


def _forge(structure, payloads=(), entries=None, **metadata):
    header = {
        "__metadata__": {
            "checksum": "0" * 32,
            "format": "mpcpack",
            "version": "1",
            "kind": "values",
            "structure": json.dumps(structure),
            **metadata,
        }
    }
    if "text" in metadata:
        header["__metadata__"]["structure"] = header["__metadata__"].pop("text")
    offset = 0
    for index, payload in enumerate(payloads):
        span = [offset, offset := offset + len(payload)]
        header[str(index)] = {"dtype": "U8", "shape": [len(payload)], "data_offsets": span}
    text = json.dumps(header | (entries or {}), separators=(",", ":")).encode()
    start, _, rest = (struct.pack("<Q", len(text)) + text).partition(b"0" * 32)
    rest += b"".join(payloads)
    return start + xxhash.xxh3_128_hexdigest(start + rest).encode() + rest


@pytest.fixture(scope="session")
def forge():
    """Writes a file as docs/formats.md describes it, with a good checksum over any content."""
    return _forge

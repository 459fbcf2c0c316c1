"""The reader on bytes that are broken, by accident or behind a good checksum."""

import json
import random
import struct
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mpcpack import PackError, pack_values, unpack_values

PACKED = pack_values({"weight": torch.ones(3), "note": "hi"})


def test_a_file_written_from_the_documentation_is_read(forge):
    packed = forge(["tuple", 1, ["torch.tensor", "int16", [2], 0]], [b"\1\0\2\0"])
    number, tensor = unpack_values(packed)
    assert (number, tensor.tolist(), tensor.dtype) == (1, [1, 2], torch.int16)


def test_every_truncation_is_refused():
    for length in range(len(PACKED)):
        with pytest.raises(PackError, match=r"truncated|cut short"):
            unpack_values(PACKED[:length])


def test_every_flipped_bit_is_refused():
    for bit in range(8 * len(PACKED)):
        altered = bytearray(PACKED)
        altered[bit // 8] ^= 1 << bit % 8
        with pytest.raises(PackError):
            unpack_values(altered)


@pytest.mark.parametrize(
    ("packed", "message"),
    [
        (PACKED + b"\0", "past their end"),
        (struct.pack("<Q", 2**62) + PACKED[8:], "over the limit"),
        (safetensors.torch.save({"a": torch.ones(1)}), "plain safetensors file"),
        (b"PK\3\4 a zip file", "not packed by mpcpack"),
    ],
    ids=["trailing", "oversized", "plain", "zip"],
)
def test_foreign_bytes_get_a_reason(packed, message):
    with pytest.raises(PackError, match=message):
        unpack_values(packed)


def test_a_path_is_not_packed_bytes():
    with pytest.raises(TypeError, match="read_bytes"):
        unpack_values("weights.safetensors")


def test_a_newer_version_asks_for_an_upgrade(forge):
    with pytest.raises(PackError, match=r"version '2'.*Upgrade"):
        unpack_values(forge(None, version="2"))


def longs(*values):
    return np.array(values, "<i8").tobytes()


def sparse(coalesced):
    parts = [["int64", [1, 2], 0], ["int64", [2], 1]]
    return ["torch.sparse", "sparse_coo", [3], coalesced, *parts]


MALFORMED = {
    "huge tensor": (["torch.tensor", "float32", [2**20, 2**20], 0], [bytes(4)]),
    "huge array": (["numpy.array", "<f4", [2**40], 0, False], [bytes(4)]),
    "huge array of nothing": (["numpy.array", "<U0", [2**33], 0, False], [b""]),
    "huge element": (["numpy.scalar", "|V2000000000", ["bytes", "00"]], []),
    "count for bytes": (["numpy.bytes", 2**33], []),
    "negative sizes": (["torch.tensor", "uint8", [-1, -1], 0], [bytes(1)]),
    "pointers": (["numpy.array", "|O8", [1], 0, False], [bytes(8)]),
    "pointers in a record": (
        ["numpy.array", ["list", ["tuple", "a", "|O"]], [1], 0, False],
        [bytes(8)],
    ),
    "payload used twice": (["list", ["bytes", 0], ["bytes", 0]], [bytes(4)]),
    "payload unused": (None, [bytes(4)]),
    "sparse index out of bounds": (sparse(False), [longs(0, 10**9), longs(1, 1)]),
    "sparse column out of bounds": (
        ["torch.sparse", "sparse_csr", [1, 3], False, *(["int64", [2], n] for n in range(3))],
        [longs(0, 2), longs(3, 0), longs(1, 1)],
    ),
    "falsely coalesced": (sparse(True), [longs(1, 1), longs(1, 1)]),
    "quantized without a scale": (["torch.tensor", "qint8", [1], 0], [bytes(1)]),
    "too few scales": (
        ["torch.quantized", "qint8", [8], 0, 0, ["float64", [1], 1], ["int64", [1], 2]],
        [bytes(8)] * 3,
    ),
    "attribute of torch as dtype": (["torch.dtype", "load"], []),
    "reused tuple": (["first", ["tuple"]], []),
    "dangling reference": (["again", -1], []),
    "object without a pickle": (["object", 0], []),
    "unhashable key": (["dict", ["list"], 1], []),
    "key without a value": (["dict", 1], []),
    "colliding keys": (["set", *(k * sys.hash_info.modulus for k in range(1001))], []),
    "vast range": (["range", 0, ["int", "f" * 1000], 1], []),
    "unknown tag": (["eval", "1"], []),
    "no tag": ([], []),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_structure_is_refused_without_allocating(name, forge):
    packed = forge(*MALFORMED[name])
    unpack_values(pack_values([np.ones(1), torch.ones(1)]))  # keeps imports out of the count
    tracemalloc.start()
    try:
        with pytest.raises(PackError):
            unpack_values(packed)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]},
        {"dtype": "U8", "shape": [2**40], "data_offsets": [4, 4 + 2**40]},
        {"dtype": "F32", "shape": [4], "data_offsets": [4, 8]},
        {"dtype": [], "shape": [4], "data_offsets": [4, 8]},
        "text",
    ],
    ids=["overlap", "beyond the end", "wrong size", "wrong dtype", "no entry"],
)
def test_a_malformed_header_entry_is_refused(entry, forge):
    packed = forge(["list", ["bytes", 0], ["bytes", 1]], [bytes(4)] * 2, {"1": entry})
    with pytest.raises(PackError, match="damaged"):
        unpack_values(packed)


@pytest.mark.parametrize("depth", [129, 150_000])
@pytest.mark.parametrize("recursion_limit", [1000, 10**7])
def test_deep_nesting_is_refused_whatever_the_recursion_limit(depth, recursion_limit, forge):
    packed = forge(None, text='["list",' * depth + "1" + "]" * depth)
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(recursion_limit)
    try:
        with pytest.raises(PackError, match="128 levels"):
            unpack_values(packed)
    finally:
        sys.setrecursionlimit(usual)


def structure_and_payloads():
    tensor = torch.eye(2)
    packed = pack_values(
        [
            {"a": tensor, 2**70: tensor, 1j: {b"b"}, range(2): list(range(64))},
            [torch.nn.Parameter(tensor), tensor.to_sparse(), tensor.max(0), tensor.shape],
            [np.zeros(2, "i1,f4"), np.float32(1), np.str_("a"), torch.nn.ReLU().state_dict()],
        ]
    )
    header = json.loads(packed[8 : 8 + int.from_bytes(packed[:8], "little")])
    stored = sorted(safetensors.deserialize(packed), key=lambda item: int(item[0]))
    return header["__metadata__"]["structure"], [bytes(entry["data"]) for _, entry in stored]


STRUCTURE, PAYLOADS = structure_and_payloads()


def positions(node):
    for index, child in enumerate(node):
        yield node, index
        if isinstance(child, list):
            yield from positions(child)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(st.integers(0, 2**32))
def test_a_mutated_structure_gives_a_value_or_a_pack_error(forge, seed):
    choose = random.Random(seed).choice
    structure = json.loads(STRUCTURE)
    places = list(positions(structure))
    parts = [node[index] for node, index in positions(json.loads(STRUCTURE))]
    node, index = choose(places)
    node[index] = choose(choose([parts, [None, -1, 2**64, 1e308, "", [], {}, [[]], True]]))
    try:
        value = unpack_values(forge(structure, PAYLOADS))
    except PackError as error:
        assert "\n" not in str(error)
    else:
        unpack_values(pack_values(value))

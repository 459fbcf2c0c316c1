import collections
import json
import math
import struct
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from mpcpack import PackError, pack_values, unpack_values

QUANTIZED = [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]
DTYPES = sorted(
    {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)} - set(QUANTIZED),
    key=str,
)


def round_trip(value):
    return unpack_values(pack_values(value))


def quietly(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return make()


def matrix():
    return torch.arange(24.0).reshape(4, 6) % 5


PLAIN = {
    "none": None,
    "42": 42,
    "bool": [True, 1, 1.0],
    "int limits": [2**63 - 1, 2**63, -(2**63), -(10**5000)],
    "floats": [-0.0, math.inf, -math.inf, 5e-324, struct.unpack("d", b"\x01" + b"\xff" * 7)[0]],
    "complex": complex(-0.0, math.nan),
    "text": ["", 'é\0"\\', "\U0001f600", "\ud83d\ude00", "\ud800", "long" * 1000],
    "bytes": [b"", b"\0", bytes(range(256)), bytearray(b"ab"), bytearray(100)],
    "1-tuple": (1,),
    "empty containers": [(), [], {}, set(), frozenset()],
    "keys": {1: "a", "1": "b", (1, None): "c", b"1": "d", frozenset({2}): "e", None: 1.5},
    "looks like a tag": ["again", 0],
    "runs of numbers": [list(range(99)), (0.5, math.nan) * 50, set(range(99)), [2**70] * 99],
    "mixed run": [*range(99), True, 1.0],
    "ranges": [range(1, 9, 2), slice(None, 3, -1)],
    "structure over a megabyte": ["a" * 1000] * 1100,
}

TORCH = {
    "0-d": lambda: torch.tensor(1.5),
    "empty": lambda: torch.empty(2, 0, 3),
    "transposed": lambda: matrix().T,
    "offset and step": lambda: matrix()[1:, ::2],
    "one strided element": lambda: matrix()[:1, 3],
    "expanded": lambda: torch.tensor([1, 2]).expand(3, 2),
    "nan": lambda: torch.tensor([math.nan, -0.0, math.inf]),
    "conjugate view": lambda: torch.tensor([1 + 2j]).conj(),
    "negative view": lambda: torch.tensor([1 + 2j]).conj().imag,
    "requires grad": lambda: matrix().requires_grad_() * 2,
    "parameter": lambda: torch.nn.Parameter(matrix()),
    "frozen parameter": lambda: torch.nn.Parameter(matrix(), requires_grad=False),
    "coo": lambda: matrix().to_sparse().requires_grad_(),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,)),
    "hybrid coo": lambda: matrix().to_sparse(1),
    "empty coo": lambda: torch.zeros(3, 3).to_sparse(),
    "csr": lambda: matrix().to_sparse_csr(),
    "csc": lambda: matrix().to_sparse_csc(),
    "bsr": lambda: matrix().to_sparse_bsr((2, 2)),
    "bsc": lambda: matrix().to_sparse_bsc((2, 2)),
    "quantized view": lambda: torch.quantize_per_tensor(matrix(), 0.5, 1, torch.qint8).T[1:],
    "per channel": lambda: torch.quantize_per_channel(
        matrix(), 0.5 ** torch.arange(4), torch.arange(4), 0, torch.qint8
    ),
    "per channel, float zero points": lambda: torch.quantize_per_channel(
        matrix(), 0.5 ** torch.arange(4), torch.arange(4.0), 0, torch.quint8
    ),
    "descriptors": lambda: [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")],
    "named result": lambda: matrix().max(dim=0),
}

NUMPY = {
    "0-d": np.array(2.5),
    "empty": np.empty((0, 3), np.int16),
    "reversed": np.arange(12).reshape(3, 4)[::-1, ::2],
    "one strided element": np.arange(12).reshape(3, 4)[:1, 2],
    "broadcast": np.broadcast_to(np.float32(1), (2, 3)),
    "big-endian": np.arange(3, dtype=">f4"),
    "text": np.array(["a", "bcd"]),
    "dates": np.array(["2020-01-01", "NaT"], "datetime64[ms]"),
    "records": np.array([(1, [2, 3])], [("a", "i1"), ("b", "f8", (2,))]),
    "scalars": [np.float64(1), np.bool_(True), np.uint64(2**64 - 1), np.complex64(1j)],
    "odd scalars": [np.str_(""), np.str_("a\0"), np.bytes_(b"a\0"), np.timedelta64(3, "s")],
    "dtypes": [np.dtype("f2"), np.dtype([("a", "i4")])],
}


@pytest.mark.parametrize("name", PLAIN)
def test_plain_values_come_back_exactly(name, assert_same):
    assert_same(round_trip(PLAIN[name]), PLAIN[name])


@pytest.mark.parametrize("name", TORCH)
def test_torch_values_come_back_exactly(name, assert_same):
    value = quietly(TORCH[name])
    assert_same(round_trip(value), value)


@pytest.mark.parametrize("name", NUMPY)
def test_numpy_values_come_back_exactly(name, assert_same):
    assert_same(round_trip(NUMPY[name]), NUMPY[name])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(dtype):
    raw = torch.arange(32, dtype=torch.uint8) % (2 if dtype == torch.bool else 255)
    back = round_trip(quietly(lambda: raw.view(dtype)))
    assert back.dtype == dtype
    assert torch.equal(back.view(torch.uint8), raw)


@pytest.mark.parametrize("dtype", QUANTIZED, ids=str)
def test_every_quantized_dtype_keeps_its_scale(dtype, assert_same):
    tensor = quietly(lambda: torch.quantize_per_tensor(torch.arange(8.0) / 8, 0.3, 1, dtype))
    assert_same(round_trip(tensor), tensor)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_sparse_rows_may_be_unsorted_as_torchs_own_products_are(batch, index_type):
    starts, columns, values = (
        torch.tensor(part, dtype=dtype).repeat(*batch, 1)
        for part, dtype in [
            ([0, 2, 2, 4], index_type),
            ([2, 0, 1, 0], index_type),
            ([1, 2, 3, 4], None),
        ]
    )
    tensor = quietly(lambda: torch.sparse_csr_tensor(starts, columns, values, (*batch, 3, 3)))
    assert torch.equal(round_trip(tensor).col_indices(), columns)


hashables = st.none() | st.booleans() | st.integers() | st.binary() | st.text(st.characters())
arrays = numpy_st.arrays(
    numpy_st.scalar_dtypes(), numpy_st.array_shapes(min_dims=0, min_side=0, max_side=3)
)
tensors = numpy_st.arrays(
    st.sampled_from(["f2", "f4", "i8", "u1", "?", "c16"]),
    numpy_st.array_shapes(min_dims=0, min_side=0, max_side=3),
).map(lambda array: torch.from_numpy(array.T))
values = st.recursive(
    hashables | st.floats() | arrays | tensors | st.sets(hashables, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(hashables, inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=120,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(values)
def test_any_nesting_comes_back_and_is_valid_safetensors(assert_same, value):
    packed = pack_values(value)
    assert_same(unpack_values(packed), value)
    safetensors.deserialize(packed)


def test_the_safetensors_library_reads_tensors_and_metadata(tmp_path):
    weight = matrix().bfloat16()
    path = tmp_path / "packed.safetensors"
    path.write_bytes(pack_values({"flag": torch.tensor([True]), "weight": weight}))
    with safetensors.safe_open(path, "pt") as file:
        assert torch.equal(file.get_tensor("1"), weight)
        metadata = file.metadata()
    assert (metadata["format"], metadata["version"], len(metadata["checksum"])) == (
        "mpcpack",
        "1",
        32,
    )
    assert json.loads(metadata["structure"])[:2] == ["dict", "flag"]


def test_a_state_dict_needs_no_pickle_and_keeps_its_layer_versions(assert_same):
    state = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).state_dict()
    back = round_trip(state)
    assert_same(back, state)
    assert back._metadata == state._metadata


def test_a_tensor_that_appears_twice_is_stored_once_and_stays_one_object():
    tensor = torch.zeros(10_000)
    packed = pack_values([tensor, {"tied": tensor}])
    first, second = unpack_values(packed)
    assert first is second["tied"]
    assert len(packed) < 41_000


def test_a_view_does_not_carry_the_rest_of_its_storage():
    secret = torch.tensor([1.0, 123456.0])
    assert struct.pack("<f", 123456.0) not in pack_values(secret[:1])


def test_results_own_their_memory_and_inputs_stay_resizable():
    tensor = torch.ones(2_000_000)
    packed = bytearray(pack_values((tensor, np.ones((300, 400), order="F"))))
    back, array = unpack_values(packed)
    packed.clear()
    assert torch.equal(back, tensor)
    assert array.flags.writeable and array.flags.f_contiguous and array.all()
    assert back.untyped_storage().resizable() and tensor.untyped_storage().resizable()


def test_a_tensor_with_freed_storage_is_refused():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(PackError, match="freed"):
        pack_values(tensor)


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {"key": v}, lambda v: (v,)])
def test_nesting_is_limited_to_128_levels(wrap):
    value = 1
    for _ in range(128):
        value = wrap(value)
    assert round_trip(value) == value
    with pytest.raises(PackError, match="128 levels"):
        pack_values(wrap(value))


def test_a_list_that_contains_itself_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(PackError, match="contains itself"):
        pack_values(cycle)


def test_plain_values_import_no_heavy_library():
    program = (
        "import sys; from mpcpack import pack_values, unpack_values\n"
        "value = {'a': [1, 2.5, b'x' * 99, {None}], 'b': list(range(99))}\n"
        "assert unpack_values(pack_values(value)) == value\n"
        "print({'torch', 'crypten', 'numpy', 'dill'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.slow
def test_tensors_need_no_crypten():
    program = (
        "import sys, torch; from mpcpack import pack_values, unpack_values\n"
        "print(unpack_values(pack_values(torch.ones(1))), 'crypten' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "tensor([1.]) False\n"


def golden_value():
    tensor = matrix()
    return {
        "plain": [value for name, value in PLAIN.items() if "megabyte" not in name],
        "torch": [quietly(make) for make in TORCH.values()],
        "numpy": list(NUMPY.values()),
        "state": collections.OrderedDict(first=tensor, second=tensor),
    }


def test_version_1_files_stay_readable(assert_same):
    packed = (Path(__file__).parent / "golden" / "values-v1.safetensors").read_bytes()
    assert_same(unpack_values(packed), golden_value())

"""CrypTen models, encrypted values and the pickle fallback."""

import collections
import dataclasses
import enum
import subprocess
import sys

import crypten
import numpy as np
import pytest
import torch
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor

from mpcpack import PackError, pack_values, unpack_values


def network(hidden=3):
    model = crypten.nn.Sequential(crypten.nn.Linear(2, hidden), crypten.nn.BatchNorm1d(hidden))
    for buffer in model.buffers():
        buffer.copy_(torch.rand(buffer.shape) + 1)
    return model


def state(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def test_a_zeroed_model_gives_its_earlier_output_again():
    inputs = torch.rand(4, 2)
    layers = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU(), torch.nn.Linear(3, 1))
    model = crypten.nn.from_pytorch(layers, inputs)
    expected, parameters = model(inputs), list(model.parameters())
    packed = pack_values(model)
    with torch.no_grad():
        for parameter in parameters:
            parameter.set_(torch.zeros_like(parameter))
    assert unpack_values(packed, model=model) is model
    assert torch.equal(model(inputs), expected)
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    with pytest.raises(TypeError, match=r"mpcpack\.convert"):
        unpack_values(packed, model=layers)


def test_buffers_load_and_what_was_cached_from_them_is_dropped():
    source, target = network(), network()
    norm = list(target.children())[1]
    norm.inv_var = torch.ones(3)
    loss, loaded = unpack_values(pack_values((0.5, source)), model=target)
    assert (loss, state(loaded)) == (0.5, state(source))
    assert norm.inv_var is None


def test_weights_without_a_model_are_a_type_error():
    with pytest.raises(TypeError, match="model=m"):
        unpack_values(pack_values([network()]))


def test_several_models_load_in_order_or_not_at_all():
    sources, targets = [network(3), network(4)], [network(3), network(4)]
    packed, before = pack_values(sources), state(targets[0])
    with pytest.raises(TypeError, match="2 CrypTen models"):
        unpack_values(packed, model=targets[0])
    assert state(targets[0]) == before
    assert list(map(state, unpack_values(packed, model=targets))) == list(map(state, sources))


@pytest.mark.parametrize(
    ("make_target", "difference"),
    [
        (lambda: network(4), r"0.weight is float32\[3, 2\] there and float32\[4, 2\]"),
        (lambda: network().to(torch.float64), "float64"),
        (
            lambda: crypten.nn.Sequential(crypten.nn.Linear(2, 3)),
            "1.weight is .* there and absent here",
        ),
        (
            lambda: crypten.nn.Sequential(*network().children(), crypten.nn.Linear(3, 1)),
            "2.weight is absent there",
        ),
    ],
)
def test_a_model_that_does_not_fit_is_left_untouched(make_target, difference):
    target = make_target()
    before = state(target)
    with pytest.raises(PackError, match=difference):
        unpack_values(pack_values(network()), model=target)
    assert state(target) == before


def test_tied_parameters_cannot_take_two_values():
    source, target = (
        crypten.nn.Sequential(crypten.nn.Linear(2, 2), crypten.nn.Linear(2, 2)) for _ in range(2)
    )
    first, second = target.children()
    second.set_parameter("weight", first.weight)
    with pytest.raises(PackError, match="tied"):
        unpack_values(pack_values(source), model=target)


def test_an_encrypted_model_is_no_target():
    target = network()
    target.encrypted = True
    with pytest.raises(TypeError, match="then encrypt it"):
        unpack_values(pack_values(network()), model=target)


def marked_encrypted(*, child):
    model = network()
    (next(model.children()) if child else model).encrypted = True
    return model


@dataclasses.dataclass
class Box:
    content: object


@pytest.mark.parametrize(
    "hide",
    [
        lambda secret: secret,
        lambda secret: {"a": [(secret,)]},
        lambda secret: Box([Box(secret)]),
        lambda secret: lambda: secret,
        lambda secret: collections.deque([secret]),
    ],
    ids=["bare", "nested", "attribute", "closure", "deque"],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: object.__new__(MPCTensor),
        lambda: object.__new__(ArithmeticSharedTensor),
        lambda: object.__new__(BinarySharedTensor),
        lambda: marked_encrypted(child=False),
        lambda: marked_encrypted(child=True),
    ],
    ids=["cryptensor", "arithmetic", "binary", "model", "layer"],
)
def test_anything_encrypted_is_refused_with_the_way_out(make, hide):
    with pytest.raises(TypeError, match=r"encrypted.*(get_plain_text|decrypt).*save_shares"):
        pack_values(hide(make()))


def test_a_party_cannot_pack_its_share(warm):
    def pack_share():
        with pytest.raises(TypeError, match="get_plain_text"):
            pack_values({"share": crypten.cryptensor([1.0])})
        return True

    assert warm(2).run(pack_share) == [True, True]


def test_other_objects_unpack_only_with_permission():
    packed = pack_values({"box": Box(1), "tensor": torch.ones(1)})
    with pytest.raises(PackError, match=r"Box.*allow_pickle=True"):
        unpack_values(packed)
    assert unpack_values(packed, allow_pickle=True)["box"] == Box(1)


def test_a_refused_pickle_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return (tmp_path / "made").mkdir, ()

    with pytest.raises(PackError):
        unpack_values(pack_values(MakesFolder()))
    assert not (tmp_path / "made").exists()


def test_subclasses_and_local_classes_keep_their_exact_types():
    Pair = collections.namedtuple("Pair", "left right")

    class Colour(enum.IntEnum):
        RED = 1

    @dataclasses.dataclass
    class Local:
        value: object

    values = [Pair(1, 2), Colour.RED, Local(Local(1)), collections.Counter("aab"), range(2**2000)]
    back = unpack_values(pack_values(values), allow_pickle=True)
    assert back == values
    assert list(map(type, back)) == list(map(type, values))


def test_arrays_of_objects_and_masked_arrays_are_pickled():
    values = [np.array([{}, 1], object), np.ma.masked_less([1, 2], 2)]
    objects, masked = unpack_values(pack_values(values), allow_pickle=True)
    assert (objects.tolist(), masked.tolist()) == ([{}, 1], [None, 2])


def test_a_local_class_reaches_a_process_that_lacks_it():
    class Greeter:
        def greet(self):
            return "hello"

    program = (
        "import sys; from mpcpack import unpack_values\n"
        "one, other = unpack_values(sys.stdin.buffer.read(), allow_pickle=True)\n"
        "print(one.greet(), type(one) is type(other))"
    )
    packed = pack_values([Greeter(), Greeter()])
    assert subprocess.check_output([sys.executable, "-c", program], input=packed) == b"hello True\n"


def test_what_dill_cannot_pickle_is_a_type_error():
    with pytest.raises(TypeError, match="Cannot pack generator"):
        pack_values([(n for n in range(3))])

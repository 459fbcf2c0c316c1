"""torch's objects arrive whole by every way, and with nothing of another rank's data."""

import ctypes
import logging
import sys

import crypten.communicator as comm
import pytest
import torch
from crypten.common.serial import register_safe_class
from crypten.mpc import run_multiprocess
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    StackDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from mpcpack import current_party, launch, pack_values, per_rank, unpack_values
from mpcpack.compat import tensor_pickling
from mpcpack.runtime.shipping.calls import pack_reply, ship_call

OWN, OTHER = 0x1111111111111111, 0x2222222222222222
ROWS = torch.tensor([OWN, OTHER, OWN, OTHER])
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


class Tagged(torch.Tensor):
    pass


class Gain(nn.Parameter):
    pass


class SelfPickling(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return super().__reduce_ex__(protocol)


def tagged(tensor):
    tensor.tag = "kept"
    return tensor


def described(tensor):
    return (
        type(tensor).__name__,
        tensor.tolist(),
        tensor.requires_grad,
        tensor.is_leaf,
        vars(tensor),
    )


def whole_tensors():
    return [
        nn.Buffer(torch.ones(2), persistent=False),
        tagged(torch.ones(2)),
        tagged(nn.Parameter(torch.ones(2))),
        tagged(Gain(torch.ones(2))),
        tagged(torch.ones(4).as_subclass(Tagged)[:2]).requires_grad_(),
    ]


def test_tensors_keep_their_class_and_attributes_as_arguments_and_results(warm):
    tensors = whole_tensors()
    (seen, returned), _ = warm().run(lambda own: (list(map(described, own)), own), tensors)
    assert seen == list(map(described, returned)) == list(map(described, tensors))
    assert list(map(type, returned)) == list(map(type, tensors))


def test_tensors_keep_their_class_and_attributes_between_parties(warm):
    def send():
        register_safe_class(Tagged)
        register_safe_class(Gain)
        own = whole_tensors() if current_party().rank == 0 else None
        return list(map(described, comm.get().broadcast_obj(own, 0)))

    assert warm().run(send) == [list(map(described, whole_tensors()))] * 2


def test_a_packed_module_keeps_its_tensors_whole():
    module = nn.Module()
    module.held = whole_tensors()
    copy = unpack_values(pack_values(module), allow_pickle=True)
    assert list(map(described, copy.held)) == list(map(described, module.held))


VIEWS = {
    "plain": lambda: ROWS[:1],
    "strided": lambda: ROWS[::2],
    "expanded": lambda: ROWS[:1].expand(9),
    "subclass": lambda: ROWS.as_subclass(Tagged)[:1],
    "self-pickling": lambda: tagged(ROWS.as_subclass(SelfPickling)[:1]),
    "parameter": lambda: tagged(nn.Parameter(ROWS[:1], requires_grad=False)),
    "buffer": lambda: nn.Buffer(ROWS[:1]),
    "in a dataset": lambda: TensorDataset(ROWS[:1]),
    "sparse": lambda: torch.sparse_coo_tensor([[0]], ROWS[:1], check_invariants=True),
    "nested": lambda: torch.nested.as_nested_tensor(ROWS.view(2, 1, 2)).chunk(2, -1)[0],
    "jagged": lambda: torch.nested.narrow(ROWS.view(2, 2, 1), 1, 0, 1, layout=torch.jagged),
}
WAYS = {
    "argument": lambda value: ship_call(print, (value,), {}, [0], 2)[0].pickled,
    "result": lambda value: b"".join(pack_reply(value, [])),
    "packed": pack_values,
    "send_obj": tensor_pickling.dumps,
}


def rows_in(sent):
    return {row for row in (OWN, OTHER) if row.to_bytes(8) in sent}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_carries_only_its_own_elements(view):
    sent = {way: rows_in(send(VIEWS[view]())) for way, send in WAYS.items()}
    assert sent == {way: {OWN} for way in WAYS}


@pytest.mark.parametrize(
    ("kind", "learnable"),
    [(torch.optim.Adam, nn.Parameter), (torch.optim.LBFGS, torch.Tensor.requires_grad_)],
)
def test_an_optimizer_goes_on_with_its_parameters(warm, kind, learnable):
    def step(parameters, optimizer):
        def loss():
            optimizer.zero_grad()
            (value := parameters[0].square().sum()).backward()
            return value

        optimizer.step(loss)
        return parameters, optimizer

    parameters = [learnable(torch.ones(2))]
    here = step(parameters, kind(parameters, lr=0.01))
    returned, _ = warm().run(step, *here)
    packed = unpack_values(pack_values(step(*here)[1]), allow_pickle=True)
    assert type(packed) is kind
    step(packed.param_groups[0]["params"], packed)
    (expected,), _ = step(*here)
    assert torch.equal(step(*returned)[0][0], expected)
    assert torch.equal(packed.param_groups[0]["params"][0], expected)


@pytest.mark.parametrize("way", ["weight_norm", "spectral_norm", "orthogonal"])
def test_a_parametrized_layer_stays_parametrized(warm, way):
    layer, x = getattr(parametrizations, way)(nn.Linear(2, 2)).eval(), torch.ones(2)
    (there, returned), _ = warm().run(lambda own: (own(x), own), layer)
    torch.testing.assert_close(there, layer(x))
    for copy in (returned, unpack_values(pack_values(layer), allow_pickle=True)):
        assert copy.state_dict().keys() == layer.state_dict().keys()
        torch.testing.assert_close(copy(x), layer(x))
        assert type(parametrize.remove_parametrizations(copy, "weight")) is nn.Linear


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_loader_leaves_its_running_workers_behind(warm):
    loader = DataLoader([1, 2], None, num_workers=1, persistent_workers=True)
    try:
        assert warm().run(list, loader) == [list(loader)] * 2 == warm().run(list, loader)
    finally:
        loader._iterator._shutdown_workers()


def test_a_librarys_closure_uses_the_ranks_own_library(warm):
    closure = eval("lambda: _handlerList", vars(logging))
    assert warm().run(lambda: closure() is logging._handlerList) == [True, True]


class Part(Subset):
    pass


class Scans(Dataset):
    def __init__(self, noise=lambda: 0):
        self.columns, self.noise = {"scan": ROWS}, noise

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return self.columns["scan"][index] + self.noise(), "label"


WHOLES = [
    Scans(),
    TensorDataset(ROWS),
    ROWS,
    ROWS.numpy(),
    list(ROWS.split(1)),
    StackDataset(ROWS, ROWS),
    ConcatDataset([TensorDataset(ROWS[:1]), TensorDataset(ROWS[1:])]),
]


@pytest.mark.parametrize("whole", WHOLES)
def test_per_rank_sends_only_the_rows_of_a_subset(warm, whole):
    loaders = per_rank(
        DataLoader(Part(Subset(whole, [1, 2, 0]), torch.tensor([1, -1]))),
        DataLoader(whole, sampler=SubsetRandomSampler([-1, 1])),
    )
    shipments = ship_call(print, (loaders,), {}, range(2), 2)
    assert [rows_in(shipment.pickled) for shipment in shipments] == [{OWN}, {OTHER}]
    read = warm().run(lambda loader: [int(batch[0]) for batch in loader], loaders)
    assert read == [[OWN] * 2, [OTHER] * 2]


def test_a_subset_keeps_its_row_numbers_and_refuses_other_rows(warm):
    def look(shared_before, own, shared_after):
        (rows,) = own.dataset.tensors
        with pytest.raises(LookupError, match="Row 3 is not in this rank's Subset"):
            rows[3]
        with pytest.raises(AttributeError, match=r"subset\.indices"):
            rows.mean()
        return rows[own.indices].tolist(), len(rows), int(shared_after.dataset[3][0])

    data = TensorDataset(torch.arange(4) * 10)
    own = per_rank(Subset(data, [2, 0]), Subset(data, [1]))
    results = warm().run(look, Subset(data, [0]), own, Subset(data, [0]))
    assert results == [([20, 0], 4, 30), ([10], 4, 30)]


def test_a_subset_of_rows_that_change_at_random_is_refused():
    augmented = Subset(Scans(lambda: torch.rand(())), [0])
    with pytest.raises(TypeError, match="a Scans draws them at random"):
        ship_call(print, (per_rank(augmented, None),), {}, range(2), 2)


def test_any_objection_to_pickling_names_the_argument(warm):
    with pytest.raises(TypeError, match=r"argument 2 .* containing pointers"):
        warm().run(print, 1, ctypes.pointer(ctypes.c_int()))


@pytest.mark.slow
def test_a_bert_that_has_been_used_goes_there_and_back(monkeypatch):
    # transformers would import it, and it does not import beside every build of torch.
    monkeypatch.setitem(sys.modules, "torchvision", None)
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)

    def states(model):
        return model(torch.tensor([[1, 2, 3]]), output_hidden_states=True).hidden_states

    model = transformers.BertModel(config).eval()
    expected = states(model)
    ((there, returned),) = launch(lambda own: (states(own), own), model, world_size=1, timeout=300)
    torch.testing.assert_close(there, expected)
    torch.testing.assert_close(states(returned), expected)
    (forked,) = run_multiprocess(1)(lambda: model)()
    torch.testing.assert_close(states(forked), expected)

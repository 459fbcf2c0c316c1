import crypten
import numpy as np
import onnx
import pytest
import torch
from torch import nn

import mpcpack
from mpcpack import PartyError, convert, per_rank, reveal_model, share_model


def with_random_state(model):
    with torch.no_grad():
        for tensor in [*model.parameters(), *model.buffers()]:
            if tensor.is_floating_point():
                tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return model.eval()


def seen_bytes(events):
    return b"".join(event.value.contiguous().numpy().tobytes() for event in events)


def leaked(secrets, seen):
    """The secret numbers that appear as float32, as float64 or in fixed point."""
    numbers = [x for secret in secrets for x in secret.detach().flatten().tolist()]
    forms = [
        np.float32,
        np.float64,
        lambda x: np.int64(x * 2**16),
        lambda x: np.int64(round(x * 2**16)),
    ]
    return [x for x in numbers if any(form(x).tobytes() in seen for form in forms)]


def torch_module(model_of, export):
    hidden = torch.rand(4) + 0.5
    model = model_of(
        lambda m, x: m.norm(m.fc(x)) * m.gain.exp() * m.loose * m.unsaved + hidden,
        fc=nn.Linear(4, 4),
        norm=nn.BatchNorm1d(4),
        gain=nn.Parameter(torch.ones(())),
        loose=torch.rand(()) + 0.5,
    )
    model.register_buffer("unsaved", torch.ones(()), persistent=False)
    with_random_state(model)
    buffers = [b for b in model.buffers() if b.is_floating_point()]
    return model, model, [*model.parameters(), *buffers, model.loose, hidden]


def folded_export(model_of, export):
    fc, norm = with_random_state(nn.Conv1d(4, 4, 1)), with_random_state(nn.BatchNorm1d(4))
    model = model_of(
        lambda m, x: m.norm(m.fc(x[..., None]))[..., 0] * m.gain.sqrt(),
        fc=fc,
        norm=norm,
        gain=nn.Parameter(torch.rand(()) + 0.5),
    ).eval()
    exported = export(model, (torch.ones(3, 4),), do_constant_folding=True)
    stored = onnx.load_from_string(exported).graph.initializer
    return exported, model, [torch.tensor(onnx.numpy_helper.to_array(t)) for t in stored]


def weights_in_constant_nodes(model_of, export):
    weight, bias = torch.rand(4, 1) + 0.5, torch.rand(1) + 0.5
    model = model_of(lambda _, x: x @ weight + bias)
    exported = export(model, (torch.ones(3, 4),))
    assert not onnx.load_from_string(exported).graph.initializer
    return exported, model, [weight, bias]


def cryptens_layers(model_of, export):
    reference = with_random_state(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    model = crypten.nn.Sequential(crypten.nn.Linear(4, 4), crypten.nn.BatchNorm1d(4))
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            tensor.copy_(reference.state_dict()[name])
    model.eval()
    return model, reference, [*model.parameters(), *model.buffers(), model._modules["1"].inv_var]


@pytest.mark.parametrize(
    "make", [torch_module, folded_export, weights_in_constant_nodes, cryptens_layers]
)
def test_the_others_get_a_working_model_and_see_no_weight(make, model_of, export, warm):
    source, reference, secrets = make(model_of, export)
    x = torch.randn(3, 4)

    def share_and_run(model):
        shared = share_model(model, x, src=1)
        return shared(crypten.cryptensor(x, src=2)).get_plain_text()

    parties = warm(3, seed=0, record=True)
    for output in parties.run(share_and_run, per_rank(None, source, None)):
        torch.testing.assert_close(output, reference(x), rtol=0, atol=0.005)
    for rank in (0, 2):
        assert leaked(secrets, seen_bytes(parties.transcript[rank])) == []


def test_reveal_model_opens_the_weights_to_one_rank_only(warm):
    original, x = (
        with_random_state(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))),
        torch.randn(3, 4),
    )

    def share_and_reveal(model):
        shared = share_model(model, x, src=0)
        revealed = reveal_model(shared, dst=2)
        assert all(module.encrypted for module in shared.modules())
        return revealed

    parties = warm(3, seed=0, record=True)
    *others, revealed = parties.run(share_and_reveal, per_rank(original, None, None))
    assert others == [None, None]
    torch.testing.assert_close(revealed(x), original(x), rtol=0, atol=1e-3)
    assert leaked(original.parameters(), seen_bytes(parties.transcript[1])) == []
    assert len(leaked(original.parameters(), seen_bytes(parties.transcript[2]))) == 28


def test_the_owner_gets_its_torch_class_back_and_keeps_its_own_model(parties2):
    def round_trip(model):
        converted = model and convert(model, torch.ones(1, 3))
        revealed = reveal_model(share_model(converted, src=1), dst=1)
        return revealed and (revealed.to_pytorch(), converted.encrypted)

    original = nn.Linear(3, 2)
    back, is_encrypted = parties2.run(round_trip, per_rank(None, original))[1]
    torch.testing.assert_close(back.state_dict(), original.state_dict(), rtol=0, atol=1e-5)
    assert not is_encrypted


def test_reveal_model_takes_a_class_of_ones_own(parties2):
    class Mine(crypten.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_parameter("scale", torch.tensor([1.5]))

    assert parties2.run(lambda: getattr(reveal_model(Mine().encrypt(), dst=0), "scale", None)) == [
        1.5,
        None,
    ]


@pytest.mark.parametrize("vocabulary", [7, 1000])
def test_a_secret_index_is_looked_up_without_being_opened(vocabulary, warm):
    table = nn.Embedding(vocabulary, 3)
    ids = torch.tensor([0, vocabulary - 1, 5, 5, vocabulary // 2])

    def look_up(model, ids):
        return model.encrypt()(crypten.cryptensor(ids, src=0)).get_plain_text(dst=0)

    parties, model = warm(3, seed=0, record=True), convert(table, ids)
    rows = parties.run(look_up, model, per_rank(ids, 0 * ids, 0 * ids))[0]
    torch.testing.assert_close(rows, table(ids), rtol=0, atol=1e-5)
    seen = parties.transcript[1]
    assert leaked([ids[1:2].double()], seen_bytes(seen)) == []
    parties.run(look_up, model, per_rank(ids.flip(0), 0 * ids, 0 * ids))
    assert [e.value.shape for e in parties.transcript[1]] == [e.value.shape for e in seen]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: share_model(None, src=0), "must pass the model"),
        (lambda: share_model(None, src=2), "rank from 0 to 1"),
        (lambda: reveal_model(crypten.nn.ReLU(), dst=0), "its encrypted model"),
    ],
)
def test_misuse_is_named_and_does_not_hang(call, message):
    with pytest.raises(PartyError, match=message):
        mpcpack.launch(call, timeout=60)


def test_a_converted_weight_answers_for_its_tensor_as_in_cryptens_tutorials(parties2):
    def party(layer, nested):
        weight = crypten.nn.from_pytorch(layer, torch.ones(1, 2)).encrypt().weight
        assert weight.share is weight.data.share and weight.size() == (2, 2)
        model = crypten.nn.from_pytorch(nested, torch.ones(1, 2)).encrypt()
        assert not hasattr(model, "head") and not hasattr(model.fc.bias, "nothing")
        assert model.stack[1].bias.share is model.weights()["stack.1.bias"].data.share
        with pytest.raises(KeyError, match=r"nothing under stack\.2"):
            model.stack[2]
        return model.fc.bias.get_plain_text()

    layer, nested = torch.nn.Linear(2, 2), torch.nn.Sequential()
    nested.fc = layer
    nested.stack = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(2, 1))
    torch.testing.assert_close(parties2.run(party, layer, nested)[0], layer.bias, atol=1e-4, rtol=0)

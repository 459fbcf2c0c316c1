import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import tenseal
import torch

from mpcpack import PackError, pack_model, pack_values, unpack_model, unpack_values
from mpcpack.packing.values import pack_document, unpack_document
from mpcpack.weights import (
    BFloat16,
    Ckks,
    Codec,
    Int8,
    Laplace,
    Pipeline,
    Zstd,
    average,
    decode,
)


@pytest.fixture(scope="module")
def owner():
    return Ckks()


@pytest.fixture(scope="module")
def public(owner):
    return Ckks(owner.public_key)


@pytest.fixture(scope="module")
def stranger():
    return Ckks()


def state(seed, width=5):
    generator = torch.Generator().manual_seed(seed)
    return {
        "weight": torch.randn(6, width, generator=generator),
        "bias": torch.randn(6, generator=generator, dtype=torch.float64),
        "steps": torch.tensor(10 * seed),
    }


MASK = {"weight": torch.arange(30).view(6, 5) % 3 == 0, "bias": True}


def test_weights_come_back_across_several_ciphertexts(owner, public):
    data = state(0, width=1000) | {"array": np.float32([1, 2]), "empty": torch.ones(0)}
    encoded = public.encode(data)
    torch.testing.assert_close(decode(encoded, key=owner.secret_key), data, atol=1e-6, rtol=0)
    assert 19 < len(encoded) / (2 * 4096 * 4) < 21


def test_only_what_is_outside_the_mask_is_in_the_bytes(owner):
    data = state(0)
    encoded = Ckks(owner, mask=MASK).encode(data)
    visible = [value.tobytes() in encoded for value in data["weight"].numpy().flat]
    assert visible == (~MASK["weight"]).flatten().tolist()
    torch.testing.assert_close(owner.decode(encoded), data, atol=1e-6, rtol=0)


def test_a_mask_may_be_names_or_one_array(owner):
    data = state(0)
    encoded = Ckks(owner, mask=["bias"]).encode(data)
    assert data["weight"].numpy().tobytes() in encoded
    assert data["bias"].numpy().tobytes() not in encoded
    back = owner.decode(Ckks(owner, mask=np.array([True, False])).encode(np.array([1.5, 2.5])))
    assert back == pytest.approx([1.5, 2.5], abs=1e-6)


def test_a_tied_weight_is_hidden_under_both_names(public):
    weight = state(0)["weight"]
    encoded = Ckks(public, mask=["embed"]).encode({"embed": weight, "head": weight.detach()})
    assert weight.numpy().tobytes() not in encoded


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (["wieght"], "'wieght', which is not among the tensors: weight, bias"),
        ({"weight": torch.ones(5, 6, dtype=torch.bool)}, r"shape \[6, 5\]"),
        ({"bias": torch.rand(6)}, "booleans"),
        ([], "nothing would be secret"),
        (torch.ones(6, dtype=torch.bool), "dict of masks"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(public, mask, message):
    with pytest.raises(ValueError, match=message):
        Ckks(public, mask=mask).encode(state(0))


def test_a_fraction_is_not_a_mask(public):
    with pytest.raises(TypeError, match="list of names"):
        Ckks(public, mask=0.1)


@pytest.mark.parametrize("value", [float("nan"), 1e6])
def test_values_that_ckks_would_garble_are_refused(public, value):
    with pytest.raises(ValueError, match="at most 262144"):
        public.encode(torch.tensor([value]))


def test_ckks_cannot_follow_a_stage_that_hides_the_floats(public):
    for stages in ((Zstd(), public), (Int8(), public), (public, Laplace(1, 1))):
        with pytest.raises(ValueError, match="cannot follow"):
            Pipeline(stages)


def test_a_missing_public_wrong_or_damaged_key_is_an_error(owner, public, stranger):
    encoded = owner.encode(state(0))
    for key, message in [
        (None, "Pass key="),
        (public, "public key cannot decrypt"),
        (stranger.secret_key, "Wrong key"),
        (b"not a key", "key is damaged"),
        ("key.bin", "Wrong kind of key"),
    ]:
        with pytest.raises(PackError, match=message):
            decode(encoded, key=key)


def test_ciphertexts_under_another_keys_name_are_caught_as_noise(owner, stranger):
    ours, theirs = (unpack_document(key.encode(state(0)), "encoded") for key in (owner, stranger))
    theirs["stages"][0][1]["key"] = ours["stages"][0][1]["key"]
    with pytest.raises(PackError, match="decrypt to noise"):
        owner.decode(pack_document("encoded", theirs))


def test_the_secret_key_never_enters_packed_bytes(owner):
    secret = owner.secret_key[-2000:-1000]
    assert secret not in owner.public_key
    assert all(secret not in packed for packed in (owner.encode(state(0)), pack_values(owner)))
    assert not hasattr(pickle.loads(pickle.dumps(owner)), "secret_key")
    assert copy.deepcopy(owner).secret_key == owner.secret_key


def test_a_users_own_tenseal_context_serves_as_the_key():
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 4096, -1, [40, 28, 40], n_threads=1)
    with pytest.raises(ValueError, match="global_scale"):
        Ckks(context)
    context.global_scale = 2**28
    back = decode(Ckks(context).encode(torch.ones(3000)), key=context)
    torch.testing.assert_close(back, torch.ones(3000), atol=1e-3, rtol=0)


def test_without_tenseal_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tenseal", None)
    with pytest.raises(ImportError, match=r"mpcpack\[ckks\]"):
        Ckks()


def weighted(states, weights):
    return {
        name: (sum(s[name] * w for s, w in zip(states, weights, strict=True)) / sum(weights)).to(
            states[0][name].dtype
        )
        for name in states[0]
    }


@pytest.mark.parametrize(
    ("chain", "error"),
    [
        (lambda key: Ckks(key), 1e-6),
        (
            lambda key: Pipeline(Laplace(1e12, 1e3, public="steps"), Ckks(key, mask=MASK), Zstd()),
            1e-6,
        ),
        (lambda key: Pipeline(BFloat16(), Ckks(key, mask=MASK), Int8(), Zstd()), 0.02),
        (lambda key: Pipeline(Int8(), Zstd()), 0.02),
    ],
    ids=["all", "masked", "masked and lossy", "no encryption"],
)
def test_the_public_key_suffices_for_a_weighted_average(owner, public, chain, error):
    states, weights = [state(seed) for seed in (1, 2, 3, 4)], [5, 2, 3, 0]
    mean = average([chain(public).encode(one) for one in states], weights, key=public)
    torch.testing.assert_close(owner.decode(mean), weighted(states, weights), atol=error, rtol=0)


def test_the_largest_values_can_be_averaged_twice_but_not_three_times(owner, public):
    encoded = [public.encode(torch.full((4096,), value)) for value in (2.0**18, 0.0)]
    once = average([encoded[0], encoded[0]], key=public)
    twice = average([once, encoded[1]], [9, 1], key=public)
    torch.testing.assert_close(owner.decode(twice), torch.full((4096,), 0.9 * 2**18))
    with pytest.raises(PackError, match="no room to average"):
        average([twice, twice], key=public)


def test_packed_state_dicts_average_without_a_codec():
    states = [state(1), state(2)]
    mean = unpack_values(average(map(pack_values, states)))
    torch.testing.assert_close(mean, weighted(states, [1, 1]))


def test_packed_models_average_under_a_mask_with_torchs_names(owner, public):
    nn, inputs = torch.nn, torch.rand(4, 3)
    first, second, expected = (
        nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).eval() for _ in range(3)
    )
    second[1].running_var += 3
    expected.load_state_dict(weighted([first.state_dict(), second.state_dict()], [1, 3]))
    codec = Pipeline(Ckks(public, mask=list(first.state_dict())), Zstd())
    uploads = [pack_model(model, inputs, codec=codec) for model in (first, second)]
    assert first[0].weight.detach().numpy().tobytes() not in uploads[0]
    mean = unpack_model(average(uploads, [1, 3], key=public), key=owner.secret_key)
    torch.testing.assert_close(mean(inputs), expected(inputs))


class Cube(Codec):
    def encode_tensor(self, tensor):
        return tensor**3


def test_bytes_that_cannot_be_averaged_together_are_refused(public, stranger):
    first = public.encode(state(0))
    for other, message in [
        (stranger.encode(state(1)), "different keys"),
        (Ckks(public, mask=MASK).encode(state(1)), "masks, shapes or dtypes differ"),
        (Zstd().encode(state(1)), "differ in their codecs"),
        (Pipeline(Cube(), public).encode(state(1)), "may not be linear"),
    ]:
        with pytest.raises(PackError, match=message):
            average([first, other], key=public)
    with pytest.raises(PackError, match="public_key"):
        average([first, first])
    with pytest.raises(PackError, match=r"float32\[6, 5\] and float32\[6, 4\]\) at 'weight'"):
        average([Zstd().encode(state(0)), Zstd().encode(state(0, width=4))])


def test_values_are_averaged_by_name_and_all_else_must_agree():
    ours = {"a": torch.ones(2), "b": [np.zeros(1), "relu"]}
    theirs = {"b": [np.ones(1), "relu"], "a": torch.zeros(2)}
    mean = unpack_values(average(map(pack_values, [ours, theirs])))
    assert (mean["a"].tolist(), mean["b"][0].tolist(), mean["b"][1]) == ([0.5, 0.5], [0.5], "relu")
    for change, message in [
        ({"c": torch.ones(1)}, "structure at 'c'"),
        ({"b": [np.ones(1)]}, r"structure at 'b\.1'"),
        ({"a": np.ones(2)}, "structure at 'a'"),
        ({"b": [np.ones(1), "tanh"]}, r"not a weight at 'b\.1'"),
    ]:
        with pytest.raises(PackError, match=message):
            average(map(pack_values, [ours, theirs | change]))


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match=r"(?i)weights"):
        average([Zstd().encode(state(0))] * 2, weights)


def test_version_1_files_stay_readable():
    folder = Path(__file__).parent / "golden"
    key = (folder / "ckks-v1.test-key").read_bytes()
    back = decode((folder / "ckks-v1.safetensors").read_bytes(), key=key)
    assert back["weight"].tolist() == pytest.approx([1.5, -2, 3], abs=0.01)


def own_context(moduli, scale_bits, rescales=True):
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 8192, -1, moduli, n_threads=1)
    context.global_scale, context.auto_rescale = 2**scale_bits, rescales
    return Ckks(context)


@pytest.mark.parametrize(
    ("moduli", "scale_bits", "rescales", "error"),
    [
        ([60, 40, 40, 60], 30, True, 1e-4),
        ([60, 40, 40, 60], 30, False, 1e-4),
        ([60, 35, 50, 60], 45, True, 1e-4),
        ([40, 20, 40], 20, True, 0.01),
    ],
)
def test_an_average_is_right_whatever_the_scale_and_moduli(moduli, scale_bits, rescales, error):
    codec = own_context(moduli, scale_bits, rescales)
    one, three = (codec.encode(torch.full((50,), value)) for value in (1.0, 3.0))
    two = average([one, three], key=codec)
    assert codec.decode(two).mean() == pytest.approx(2, abs=error)
    if len(moduli) > 3:
        again = average([two, three], [3, 1], key=codec)
        assert codec.decode(again).mean() == pytest.approx(2.25, abs=error)


def test_a_scale_that_noise_would_drown_is_refused():
    with pytest.raises(ValueError, match=r"at least 2\*\*17"):
        own_context([40, 20, 40], 10).encode(torch.ones(2))


def test_a_key_or_ciphertext_from_a_newer_seal_names_both_versions(owner):
    def from_the_future(serialized):
        version = serialized.index(b"\x5e\xa1\x10") + 3
        return serialized[:version] + bytes([9, 7]) + serialized[version + 2 :]

    words = rf"SEAL 9\.7, and TenSEAL {tenseal.__version__} here has SEAL 4\."
    with pytest.raises(PackError, match=words):
        Ckks(from_the_future(owner.public_key))
    document = unpack_document(owner.encode(torch.ones(2)), "encoded")
    ciphertexts = document["stages"][0][1]["ciphertexts"]
    ciphertexts[0] = from_the_future(ciphertexts[0])
    with pytest.raises(PackError, match=words):
        owner.decode(pack_document("encoded", document))


def test_a_bias_in_a_pair_and_integers_are_encrypted(owner, public):
    weight, bias, ids = torch.randn(6, 5), torch.randn(6), torch.arange(-(2**18), 2**18, 999)
    data = {"layer": (weight, bias), "ids": ids, "flags": np.arange(99) % 7 == 0}
    encoded = public.encode(data)
    assert not any(np.asarray(each).tobytes() in encoded for each in (bias, ids, data["flags"]))
    torch.testing.assert_close(owner.decode(encoded), data, atol=1e-6, rtol=0)
    assert ids.numpy().tobytes() not in Ckks(public, mask=["ids", "layer.0"]).encode(data)


def test_a_python_number_is_refused_unless_it_is_public(owner):
    data = {"weight": torch.ones(2), "loss": 0.25}
    with pytest.raises(TypeError, match=r"cannot protect 'loss'.*public=\['loss'\]"):
        owner.encode(data)
    codec = pickle.loads(pickle.dumps(Ckks(owner, public="loss")))
    assert owner.decode(codec.encode(data))["loss"] == 0.25


def test_class_labels_and_a_batch_norm_come_back_usable(owner):
    norm, labels = torch.nn.BatchNorm1d(50), torch.tensor([2**40, 1])
    norm.running_var.zero_(), norm.num_batches_tracked.fill_(2**40)
    batch, back = owner.decode(owner.encode([(torch.ones(2, 3), labels), norm.state_dict()]))
    assert batch[1].equal(labels)
    assert back["num_batches_tracked"] == 2**40
    assert back["running_var"].min() == 0

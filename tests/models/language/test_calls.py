import pytest
import torch

import mpcpack
from mpcpack import ConversionError, convert
from mpcpack.models import language
from mpcpack.models.operators import caches

IDS = torch.tensor([[0, 0, 7, 9, 3, 30], [5, 1, 39, 2, 8, 11]])
MASK = (IDS != 0).long()


def assert_same_logits(ours, theirs):
    real = MASK[:, -ours.shape[1] :].bool()
    torch.testing.assert_close(ours[real], theirs[:, -ours.shape[1] :][real], rtol=0, atol=1e-4)


def assert_called_like(model, original):
    expected = original(IDS, attention_mask=MASK).logits
    assert_same_logits(model(IDS, attention_mask=MASK).logits, expected)
    assert_same_logits(model(IDS, use_cache=True).logits, original(IDS).logits)
    first = model(IDS[:, :4], MASK[:, :4], logits_to_keep=1)
    assert first.logits.shape == (2, 1, 40)
    rest = model(IDS[:, 4:], MASK, past_key_values=first.past_key_values)
    assert_same_logits(rest.logits, expected)


def test_it_is_called_like_the_original_after_packing(family):
    assert_called_like(mpcpack.unpack_model(mpcpack.pack_model(family.converted)), family.torch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_it_converts_without_torchscript(name, tiny, without_torchscript):
    assert_called_like(convert(tiny(name)), tiny(name))


@pytest.mark.slow
def test_it_survives_a_trip_through_onnx(pair):
    exported = mpcpack.utils.pytorch_to_onnx(pair("llama").torch, IDS)
    assert_called_like(convert(exported), pair("llama").torch)


def test_the_weights_are_the_parameters_and_tied_ones_stay_tied(pair):
    for models in map(pair, ["gpt2", "llama"]):
        assert "lm_head.weight" not in models.converted.weights()
        assert set(models.converted.weights()) == set(dict(models.torch.named_parameters()))


def test_a_half_model_converts_and_comes_back_as_it_was(tiny):
    original = tiny("llama").bfloat16()
    attention = original.config._attn_implementation
    converted = convert(original, IDS)
    back = converted.to_pytorch()
    torch.testing.assert_close(back.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert original.config._attn_implementation == back.config._attn_implementation == attention
    assert_called_like(converted, original.float())


def test_with_the_cache_turned_off_it_is_an_ordinary_model(pair):
    original = pair("llama").torch
    converted = convert(original, {"input_ids": IDS, "attention_mask": MASK, "use_cache": False})
    assert list(converted(IDS, MASK)) == ["logits"]
    with pytest.raises(TypeError, match="without a dummy_input"):
        mpcpack.generate(converted, IDS, max_new_tokens=1)


def test_a_model_without_keys_and_values_is_refused_by_name(tiny):
    with pytest.raises(ConversionError, match="dummy_input"):
        convert(tiny("mamba", num_hidden_layers=1))


def test_a_cache_must_be_its_own_and_under_the_mask(pair, transformers):
    model = pair("gpt2").converted
    cache = model(IDS).past_key_values
    with pytest.raises(ValueError, match=r"\[2, 7\].*the cached ones too"):
        model(IDS[:, :1], MASK[:, :1], past_key_values=cache)
    with pytest.raises(TypeError, match=r"what this model returned.*DynamicCache"):
        model(IDS, past_key_values=transformers.DynamicCache())


def test_a_cache_in_blocks_leaves_the_full_ones_alone(family, monkeypatch):
    monkeypatch.setattr(caches, "_BLOCK_TOKENS", 2)

    def in_pieces(model, ids):
        empty = language.empty_cache(model.program, len(ids), in_blocks=True)
        first = model(ids[:, :3], MASK[:, :3], past_key_values=empty).past_key_values
        second = model(ids[:, 3:4], MASK[:, :4], past_key_values=first).past_key_values
        logits, third = model(ids[:, 4:], MASK, past_key_values=second).values()
        assert [block.shape[2] for block in third[0][0]] == [3, 3]
        assert third[0][0][0] is first[0][0][0]
        return logits

    expected = family.torch(IDS, attention_mask=MASK).logits[:, 4:]
    logits = mpcpack.simulate(in_pieces, family.converted, IDS, engine="native")
    torch.testing.assert_close(logits, expected, rtol=0, atol=0.005)


def test_a_secret_cache_is_handed_out_as_tensors(pair):
    def keys(model, ids):
        cache = model(ids[:, :4]).past_key_values
        return model(ids[:, 4:], past_key_values=cache).past_key_values[1][0]

    llama = pair("llama")
    expected = llama.torch(IDS).past_key_values.layers[1].keys
    found = mpcpack.simulate(keys, llama.converted, IDS)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.01)


def test_compare_takes_a_language_model_as_it_is(pair, warm):
    parties, tokens = warm(2, engine="native"), torch.tensor([[3, 1, 4]])
    assert 0 < mpcpack.compare(pair("gpt2").torch, tokens, parties=parties).max_error < 0.01


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_an_encrypted_module_takes_secret_tokens_and_a_secret_mask(transformers, attention):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=1, attn_implementation=attention, **sizes)
    model = transformers.BertModel(config).eval()
    ids, mask = torch.tensor([[3, 1, 4, 0]]), torch.tensor([[1, 1, 1, 0]])
    expected = model(ids, mask)[0].detach()
    got = mpcpack.simulate(lambda *x: mpcpack.encrypt_module(model)(*x)[0], ids, mask)
    torch.testing.assert_close(got, expected, atol=5e-3, rtol=0)

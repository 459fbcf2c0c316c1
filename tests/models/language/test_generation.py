import sys
from functools import partial
from pathlib import Path

import crypten
import pytest
import torch

import mpcpack
from mpcpack import generate, per_rank

PROMPTS = [[7, 9], [5, 1, 39, 2], [12, 30, 4]]
PADDED = torch.tensor([[0, 0, 7, 9], [5, 1, 39, 2], [12, 30, 4, 0]])  # on either side
MASK = (PADDED != 0).long()
NEW = 3
OPTIONS = {"engine": "native", "provider": "TTP", "seed": 0, "transport": "shm"}


def assert_greedy(model, prompts, text, tolerance=0.02):
    """Each new token is torch's best, which torch finds with no padding and no cache."""
    for prompt, new in zip(prompts, text[:, -NEW:].long(), strict=True):
        ids = torch.cat([torch.tensor(prompt), new])[None]
        logits = model(ids, use_cache=False).logits[0, -NEW - 1 : -1]
        assert (logits.amax(1) - logits[range(NEW), new]).max() <= tolerance


def answer(packed, ids, mask):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        shared = mpcpack.share_model(packed and mpcpack.unpack_model(packed), src=0)
        ids, mask = (crypten.cryptensor(x, src=1) for x in (ids, mask))
        return generate(shared, ids, max_new_tokens=NEW, attention_mask=mask).get_plain_text(dst=1)


@pytest.mark.parametrize(
    ("engine", "world_size"),
    [
        ("native", 2),
        pytest.param("native", 3, marks=pytest.mark.slow),
        pytest.param("crypten", 2, marks=pytest.mark.slow),
    ],
)
def test_a_secret_padded_batch_gets_torchs_tokens(family, warm, engine, world_size):
    def only(rank, value, other):
        return per_rank(*(value if r == rank else other for r in range(world_size)))

    parties = warm(world_size, **OPTIONS | {"engine": engine})
    inputs = only(1, PADDED, 0 * PADDED), only(1, MASK, 0 * MASK)
    texts = parties.run(answer, only(0, mpcpack.pack_model(family.converted), None), *inputs)
    assert texts[0] is None
    assert texts[1][:, :-NEW].tolist() == PADDED.tolist()
    assert not texts[1].frac().any()
    assert_greedy(family.torch, PROMPTS, texts[1])


def second_token(packed, ids):
    shared, ids = mpcpack.unpack_model(packed).encrypt(), crypten.cryptensor(ids)
    generate(shared, ids[:, :1], max_new_tokens=1)  # opens the weights
    generate(shared, ids, max_new_tokens=1)
    generate(shared, ids, max_new_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_later_token_opens_neither_the_weights_nor_a_full_cache(name, tiny, warm):
    sizes = {"hidden_size": 256, "num_hidden_layers": 1, "max_position_embeddings": 40}
    packed, parties = mpcpack.pack_model(tiny(name, **sizes)), warm(2, **OPTIONS)

    def bytes_after(tokens):
        parties.run(second_token, packed, torch.arange(tokens)[None])
        *_, one, two = parties.cost.by_line.values()
        return two.bytes - one.bytes

    short, long, opening = bytes_after(1), bytes_after(32), 16  # bytes for a value
    assert short < opening * 256 * 256  # less than one weight
    assert long - short < opening * 32 * 128  # less than the keys


@pytest.mark.parametrize("mask", [MASK, MASK.bool(), MASK.float()])
def test_a_model_that_is_not_encrypted_generates_in_the_clear(family, mask):
    text = generate(family.converted, PADDED, max_new_tokens=NEW, attention_mask=mask)
    assert text[:, :-NEW].equal(PADDED)
    assert_greedy(family.torch, PROMPTS, text, tolerance=1e-4)


def test_the_prompt_and_the_mask_may_be_public(pair):
    llama = pair("llama")

    def run(model, ids):
        public = generate(model, PADDED, max_new_tokens=NEW, attention_mask=MASK)
        assert isinstance(public, crypten.CrypTensor)
        return public, generate(model, ids, max_new_tokens=NEW)

    public, unmasked = mpcpack.simulate(run, llama.converted, PADDED[1:2])
    assert_greedy(llama.torch, PROMPTS, public)
    assert_greedy(llama.torch, PROMPTS[1:2], unmasked)


def test_a_stored_model_still_generates():
    stored = (Path(__file__).parent / "golden/llama-v1.mpcpack").read_bytes()
    model = mpcpack.unpack_model(stored)
    text = mpcpack.simulate(partial(generate, max_new_tokens=4), model, torch.tensor([[3, 9]]))
    assert text.tolist() == [[3, 9, 5, 1, 11, 1]]  # as transformers gave it


def test_no_new_token_gives_the_prompt(pair):
    assert generate(pair("gpt2").converted, PADDED, max_new_tokens=0).equal(PADDED)


def test_progress_shows_once_and_only_on_the_callers_terminal(pair, warm, capsys, monkeypatch):
    def job(packed):
        generate(mpcpack.unpack_model(packed), PADDED, max_new_tokens=2)

    parties, packed = warm(2, **OPTIONS), mpcpack.pack_model(pair("gpt2").converted)
    parties.run(job, packed)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    parties.run(job, packed)
    assert capsys.readouterr().err.count("1/2 tokens\r") == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_new_tokens": -1}, "max_new_tokens must be"),
        ({"max_new_tokens": 14}, "17 tokens, but the model has 16 positions"),
        ({"temperature": -0.5}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_k": 0}, "top_k must be"),
        ({"input_ids": PADDED[0]}, r"\[batch, tokens\], not \[4\]"),
        ({"input_ids": PADDED[:, :0]}, r"\[batch, tokens\], not \[3, 0\]"),
        ({"input_ids": "Hello"}, "not str"),
        ({"attention_mask": MASK[:1]}, r"attention_mask must be a tensor of shape \[3, 4\]"),
    ],
)
def test_bad_arguments_are_named(pair, change, message):
    with pytest.raises(ValueError, match=message):
        generate(pair("gpt2").converted, **{"input_ids": PADDED, "max_new_tokens": 1} | change)


def test_a_torch_model_must_be_shared_first(pair):
    with pytest.raises(TypeError, match="share_model"):
        generate(pair("gpt2").torch, PADDED, max_new_tokens=1)


def test_padding_needs_no_mask_where_transformers_needs_none(pair, tiny):
    llama, ids = pair("llama"), PADDED[:2]
    expected = llama.torch.generate(ids, max_new_tokens=NEW)
    assert generate(llama.converted, ids, max_new_tokens=NEW).equal(expected)
    secret = mpcpack.simulate(partial(generate, max_new_tokens=NEW), llama.converted, ids)
    assert secret.tolist() == expected.tolist()
    ending = tiny("llama", num_hidden_layers=1, eos_token_id=[3, 0])  # so 0 may be a real token
    expected = ending.generate(ids, max_new_tokens=1)
    assert generate(mpcpack.convert(ending), ids, max_new_tokens=1).equal(expected)


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [4.0, 9.0]}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 8}),
        pytest.param(
            "llama",
            {
                "rope_parameters": {"rope_type": "dynamic", "factor": 2},
                "max_position_embeddings": 8,
            },
            marks=pytest.mark.slow,
        ),
        pytest.param("mpt", {"max_seq_len": 8, "initializer_range": 0.3}, marks=pytest.mark.slow),
    ],
)
def test_a_length_at_which_the_model_changes_is_refused(name, settings, tiny):
    original, ids = tiny(name, num_hidden_layers=1, **settings), PADDED[1:2]
    expected = original.generate(ids, max_new_tokens=5, use_cache=False)
    if name != "mpt":
        original(torch.ones(1, 12).long())  # leaves the frequencies for long texts behind
    model = mpcpack.convert(original)
    text = mpcpack.simulate(partial(generate, max_new_tokens=5), model, ids)
    assert text.tolist() == expected.tolist()
    with pytest.raises(ValueError, match="9 tokens, but the model has 8 positions"):
        generate(model, ids, max_new_tokens=6)

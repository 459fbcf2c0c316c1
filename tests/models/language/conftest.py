"""Tiny random language models, one for each family."""

import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch

import mpcpack

TOKENS = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 24, "initializer_range": 0.3}
FAMILIES = {
    "gpt2": {"initializer_range": 0.3},
    "llama": GROUPED | {"tie_word_embeddings": True},
    "mistral": GROUPED | {"sliding_window": 3},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 8},
    "gemma2": GROUPED | {"head_dim": 8, "sliding_window": 3},
    "phi3": GROUPED,
    "gpt_neox": {"intermediate_size": 24, "hidden_size": 32, "initializer_range": 0.3},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16, "init_std": 0.3},
}
QUICK = ("gpt2", "llama")


@pytest.fixture(scope="session")
def transformers():
    # CrypTen installs torchvision, which fails to import beside a CPU build of torch.
    sys.modules.setdefault("torchvision", None)
    import transformers

    return transformers


@pytest.fixture(scope="session")
def tiny(transformers):
    def make(family, **settings):
        settings = TOKENS | SIZES | FAMILIES.get(family, {}) | settings
        config = transformers.AutoConfig.for_model(family, **settings)
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).eval()

    return make


@pytest.fixture(scope="session")
def pair(tiny):
    """A torch model beside its conversion. Tests must change neither."""

    @cache
    def make(family):
        model = tiny(family)
        return SimpleNamespace(torch=model, converted=mpcpack.convert(model))

    return make


@pytest.fixture(
    params=[pytest.param(f, marks=() if f in QUICK else pytest.mark.slow) for f in FAMILIES]
)
def family(request, pair):
    return pair(request.param)

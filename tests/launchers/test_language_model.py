import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

JOB = Path(__file__).parents[2] / "launchers/language_model.py"
WORDS = ["end", "keep", "it", "secret", "safe", "from", "all", "of", "them"]
PROMPT = "keep it secret"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a tiny model, and its own answer to the prompt."""
    sys.modules.setdefault("torchvision", None)  # as the job does
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, eos_token_id=0, initializer_range=1.0, **sizes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    ids = model.generate(torch.tensor([tokenizer.encode(PROMPT)]), max_new_tokens=4)[0]
    text = tokenizer.decode(ids, skip_special_tokens=True)
    assert len(text) > len(PROMPT)
    return folder, text


def test_the_text_is_printed_once(saved):
    folder, text = saved
    command = [sys.executable, JOB, folder, PROMPT, "--max-new-tokens=4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout) == (0, f"{text}\n"), done.stderr

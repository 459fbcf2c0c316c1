import json
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from mpcpack.runtime.hosts.tls import keys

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
    model.lm_head.weight.data[0] = 0  # or the text would end at once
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


def test_the_text_stops_at_any_of_the_models_end_tokens(saved, tmp_path):
    folder, text = saved
    last = text.split()[-1]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    settings = {"eos_token_id": [0, WORDS.index(last)]}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    command = [sys.executable, JOB, tmp_path, PROMPT, "--max-new-tokens=4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.stdout.split() == text.split()[: text.split().index(last, 3)], done.stderr


def test_from_a_roster_only_the_prompts_party_prints(saved, tmp_path):
    folder, text = saved
    mpcpack = [sys.executable, "-m", "mpcpack"]
    scripts = {
        "alice": [JOB, folder],
        "bob": [JOB, folder, PROMPT, "--max-new-tokens=4"],
        "carol": [],
    }
    with ExitStack() as cleanup:
        for name, script in scripts.items():
            keys.generate(str(tmp_path / name))
            holder = cleanup.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            with open(tmp_path / "roster.toml", "a") as roster:
                roster.write(
                    f'{"[[party]]" if script else "[dealer]"}\nname = "{name}"\n'
                    f'address = "127.0.0.1:{holder.getsockname()[1]}"\ncertificate = "{name}.crt"\n'
                )
        started = []
        for name, script in scripts.items():
            command = [*mpcpack, "party", "--roster=roster.toml", f"--key={name}.key", *script]
            process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
            started.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        printed = [process.communicate(timeout=600)[0] for process in started]
    assert printed == ["", f"[rank 1] {text}\n", ""]
    assert [process.returncode for process in started] == [0, 0, 0]

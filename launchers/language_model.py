"""Continues one party's prompt with another party's pretrained language model.

Rank 0 loads the weights. Rank 1 has the prompt, loads only the tokenizer, and alone sees the text.
Rank 0 learns the prompt's length and the options.

    pip install '.[bench]'
    python launchers/language_model.py distilbert/distilgpt2 "The key to a good secret is"

Between organisations, each party of the roster runs one of these, and the dealer runs no script:

    mpcpack party --roster roster.toml --key alice.key \\
        launchers/language_model.py distilbert/distilgpt2
    mpcpack party --roster roster.toml --key bob.key \\
        launchers/language_model.py distilbert/distilgpt2 "The key to a good secret is"
"""

import argparse
from typing import Any

import crypten
import torch
from pretrained import CLIENT, OPTIONS, OWNER, import_transformers

import mpcpack


def load_model(name: str) -> torch.nn.Module:
    return import_transformers().AutoModelForCausalLM.from_pretrained(name)


def end_tokens(model: Any) -> list[int]:
    """A chat model often has several, and its tokenizer names only one."""
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or [])


def token_ids(tokenizer: Any, prompt: str, chat: bool) -> torch.Tensor:
    if chat:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer(prompt, add_special_tokens=not chat, return_tensors="pt")["input_ids"]


def answer(name: str, prompt: str | None, chat: bool, settings: dict[str, Any]) -> None:
    """Runs on every party. Only the client has a prompt, and its settings count."""
    rank = mpcpack.current_party().rank
    if rank == CLIENT:
        if not prompt:
            raise SystemExit(f"Rank {CLIENT} must give a prompt after the model's name.")
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(name)
        ids = token_ids(tokenizer, prompt, chat)
    request = (ids.shape[1], settings) if rank == CLIENT else None
    length, settings = crypten.communicator.get().broadcast_obj(request, CLIENT)

    model = load_model(name) if rank == OWNER else None
    ends = crypten.communicator.get().broadcast_obj(model and end_tokens(model), OWNER)
    model = mpcpack.share_model(model, src=OWNER)
    secret = crypten.cryptensor(ids if rank == CLIENT else torch.zeros(1, length), src=CLIENT)
    text = mpcpack.generate(model, secret, **settings).get_plain_text(dst=CLIENT)

    if rank == CLIENT:
        tokens = text[0].long().tolist()
        ends = ends or [tokenizer.eos_token_id]
        end = next((place for place in range(length, len(tokens)) if tokens[place] in ends), None)
        print(tokenizer.decode(tokens[length if chat else 0 : end], skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("prompt", nargs="?", help=f"under `mpcpack party`, on rank {CLIENT} alone")
    parser.add_argument("--chat", action="store_true", help="use the model's chat template")
    parser.add_argument("--max-new-tokens", type=int, default=20)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--top-k", type=int)
    settings = vars(parser.parse_args())
    name, prompt, chat = (settings.pop(key) for key in ("model", "prompt", "chat"))
    if crypten.is_initialized():
        answer(name, prompt, chat, settings)
    elif not prompt:
        parser.error("give a prompt")
    else:
        mpcpack.launch(answer, name, mpcpack.per_rank(None, prompt), chat, settings, **OPTIONS)


if __name__ == "__main__":
    main()

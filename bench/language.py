"""Measures generation with the weights on rank 0, the prompt on rank 1, and a dealer.

python bench/language.py [speed] [long] [distilgpt2] [smollm2] [converting]

The prompts were written by a language model.
"""

import resource
import sys
import time
from pathlib import Path
from typing import Any

import crypten
import torch
from measuring import print_ratio, print_row

import mpcpack

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The doctor looked at the results and said",
    "Once upon a time, in a small village by the sea,",
    "The capital of France is",
]
NEW_TOKENS = 20
LONG_PROMPT = 256  # tokens
NEAR_TIE = 0.02
NATIVE: dict[str, Any] = {"engine": "native", "provider": "TTP", "transport": "shm"}


def import_transformers() -> Any:
    sys.modules.setdefault("torchvision", None)  # type: ignore[arg-type]  # see launchers/pretrained.py
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers


def load(name: str) -> torch.nn.Module:
    return import_transformers().AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def tokenized(name: str, prompts: list[str]) -> Any:
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer(prompts, padding=True, return_tensors="pt")


def share(name: str) -> crypten.nn.Module:
    return mpcpack.share_model(load(name) if mpcpack.current_party().rank == 0 else None, src=0)


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def print_limit(work: str, value: float, limit: float, unit: str) -> None:
    verdict = "met" if value <= limit else "MISSED"
    print_row(work, "", f"{value:,.2f} {unit}", "", f"<= {limit} {unit}", verdict)


def without_cache(ids: torch.Tensor) -> float:
    """Seconds for a token. They only grow with the text, so the first is the fairest."""
    model, prompt = share(DISTILGPT2), crypten.cryptensor(ids, src=1)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        mpcpack.generate(model, prompt, max_new_tokens=1)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def with_cache(ids: torch.Tensor) -> tuple[float, float, int]:
    """Seconds for the first token and for each later one. Each call's cost is on its own line."""
    model, prompt = share(DISTILGPT2), crypten.cryptensor(ids, src=1)
    mpcpack.generate(model, prompt[:, :1], max_new_tokens=1)  # opens the weights
    start = time.perf_counter()
    mpcpack.generate(model, prompt, max_new_tokens=1)  # first
    middle = time.perf_counter()
    mpcpack.generate(model, prompt, max_new_tokens=NEW_TOKENS)  # all
    first, whole = middle - start, time.perf_counter() - middle
    return first, (whole - first) / (NEW_TOKENS - 1), peak_memory()


def later_tokens(ids: torch.Tensor) -> float:
    """Prints their cost, and returns the seconds for each."""
    with mpcpack.Parties(2, **NATIVE) as parties:
        firsts, laters, peaks = zip(*parties.run(with_cache, ids), strict=True)
    assert parties.cost is not None
    source = Path(__file__).read_text().splitlines()
    first, whole = (
        parties.cost.by_line[f"language.py:{number}"]
        for number, line in enumerate(source, start=1)
        if line.endswith(("# first", "# all"))
    )
    rounds, sent = ((b - a) / (NEW_TOKENS - 1) for a, b in zip(first, whole, strict=True))
    print(f"a prompt of {ids.shape[1]} tokens")
    print_row("  first token", "", f"{firsts[1]:.2f} s", f"{first.bytes / 1e6:,.0f} MB")
    print_row("  each later token", "", f"{laters[1]:.2f} s", f"{rounds:,.0f} rounds")
    print_limit("  each later token, between the parties", sent / 1e6, 25, "MB")
    print_limit("  peak memory of a party", max(peaks) / 1e9, 2.5, "GB")
    return laters[1]


def speed() -> None:
    ids = tokenized(DISTILGPT2, PROMPTS[:1])["input_ids"]
    seconds = later_tokens(ids)
    default = mpcpack.launch(without_cache, ids, transport="shm")[1]
    print_ratio("  beside the default engine with no cache", default, seconds, faster=6)


def long_prompt() -> None:
    ids = tokenized(DISTILGPT2, PROMPTS[:1])["input_ids"]
    later_tokens(ids.repeat(1, LONG_PROMPT)[:, :LONG_PROMPT])


def answer(name: str, ids: torch.Tensor, mask: torch.Tensor) -> Any:
    ids, mask = (crypten.cryptensor(x, src=1) for x in (ids, mask))
    text = mpcpack.generate(share(name), ids, max_new_tokens=NEW_TOKENS, attention_mask=mask)
    return text.get_plain_text(dst=1)


def agreement(name: str) -> None:
    """Torch reads each secret continuation, and says at each step what it would have picked."""
    batch = tokenized(name, PROMPTS)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    texts = mpcpack.launch(answer, name, ids, mask, **NATIVE)[1].long()
    model, gaps = load(name), []
    for prompt, real, new in zip(ids, mask.bool(), texts[:, -NEW_TOKENS:], strict=True):
        with torch.no_grad():
            logits = model(torch.cat([prompt[real], new])[None]).logits[0, -NEW_TOKENS - 1 : -1]
        gaps += (logits.amax(1) - logits[range(NEW_TOKENS), new]).tolist()
    matching, verdict = f"{gaps.count(0)} of {len(gaps)}", max(gaps) <= NEAR_TIE
    cells = matching, f"gap {max(gaps):.4f}", f"<= {NEAR_TIE}", "met" if verdict else "MISSED"
    print_row(f"{name.partition('/')[2]}, torch's tokens", "", *cells)


def memory_to_convert() -> float:
    """As a multiple of the weights' size. The torch model itself counts."""
    import_transformers().LlamaForCausalLM  # noqa: B018
    convert, imports = mpcpack.convert, peak_memory()
    model = load(SMOLLM2)
    convert(model)
    return (peak_memory() - imports) / sum(weight.nbytes for weight in model.parameters())


def converting() -> None:
    ratio = mpcpack.launch(memory_to_convert, world_size=1)[0]
    print_limit("converting SmolLM2, over its weights' size", ratio, 3, "x")


ROWS = {
    "speed": speed,
    "long": long_prompt,
    "distilgpt2": lambda: agreement(DISTILGPT2),
    "smollm2": lambda: agreement(SMOLLM2),
    "converting": converting,
}

if __name__ == "__main__":
    for row in sys.argv[1:] or ROWS:
        ROWS[row]()

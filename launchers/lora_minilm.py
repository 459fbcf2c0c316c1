"""Fine-tunes one party's pretrained MiniLM on another party's sentences, with LoRA from peft.

The weights, token ids, attention mask and labels are all secret, and only the owner learns the
trained adapter. The weights are sentence-transformers/all-MiniLM-L6-v2, downloaded from Hugging
Face. The sentences were written by a language model, and are model-labelled.

    pip install '.[bench]'
    python launchers/lora_minilm.py
"""

import time
from typing import Any

import crypten
import torch
from distilbert_sentiment import SENTENCES
from pretrained import CLIENT, OWNER, import_transformers

import mpcpack

NAME = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = [1, 0] * 4  # of the first sentences
STEPS = 3
LEAST_COSINE = 0.99


def build(*, pretrained: bool) -> torch.nn.Module:
    """The client needs only the architecture. Dropout is off, so that two runs can be compared."""
    transformers = import_transformers()
    transformers.logging.set_verbosity_error()
    import peft

    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    config = transformers.AutoConfig.from_pretrained(NAME)
    model = kind.from_pretrained(NAME) if pretrained else kind.from_config(config)
    adapter = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])
    return peft.get_peft_model(model, adapter).eval()


def load_batch() -> list[torch.Tensor]:
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(NAME)
    batch = tokenizer(SENTENCES[: len(LABELS)], padding=True, return_tensors="pt")
    return [batch["input_ids"], batch["attention_mask"], torch.tensor(LABELS)]


def trained_parameters(model: torch.nn.Module) -> list[Any]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def train(model: torch.nn.Module, ids: Any, mask: Any, labels: Any) -> None:
    """The same loop for plain tensors and for secrets."""
    optimizer = torch.optim.AdamW(trained_parameters(model), lr=1e-3)
    for _ in range(STEPS):
        optimizer.zero_grad()
        scores = model(input_ids=ids, attention_mask=mask).logits
        torch.nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()


def fine_tune(shapes: list[torch.Size]) -> list[torch.Tensor | None]:
    rank = mpcpack.current_party().rank
    model = mpcpack.encrypt_module(build(pretrained=rank == OWNER), src=OWNER)
    blanks = [torch.zeros(shape, dtype=torch.long) for shape in shapes]
    batch = load_batch() if rank == CLIENT else blanks
    train(model, *(crypten.cryptensor(each, src=CLIENT) for each in batch))
    return [parameter.get_plain_text(dst=OWNER) for parameter in trained_parameters(model)]


def main() -> None:
    model, batch = build(pretrained=True), load_batch()
    flatten = torch.nn.utils.parameters_to_vector
    before = flatten(trained_parameters(model)).detach()
    train(model, *batch)
    expected = flatten(trained_parameters(model)).detach() - before

    started = time.perf_counter()
    with mpcpack.Parties(2) as parties:
        trained = parties.run(fine_tune, [each.shape for each in batch])[OWNER]
        cost = parties.cost
    assert cost is not None
    cosine = torch.cosine_similarity(flatten(trained) - before, expected, dim=0).item()
    print(f"cosine with torch's updates  {cosine:.4f}")
    print(f"time for {STEPS} steps             {time.perf_counter() - started:.1f} s")
    print(f"rounds                       {cost.rounds:,}")
    print(f"bytes                        {cost.bytes:,}")
    if cosine <= LEAST_COSINE:
        raise SystemExit("The encrypted updates differ from torch's.")


if __name__ == "__main__":
    main()

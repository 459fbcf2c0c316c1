"""Scores one party's sentences with another party's pretrained DistilBERT.

The token ids and the attention mask are secret; only the padded length shows. The weights are
distilbert/distilbert-base-uncased-finetuned-sst-2-english, downloaded from Hugging Face. The
sentences were written by a language model.

    pip install '.[bench]'
    python launchers/distilbert_sentiment.py
"""

import torch
from pretrained import import_transformers, run_and_report

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

SENTENCES = [
    "The cast is wonderful from start to finish.",
    "I wanted those two hours of my life back.",
    "A small film with a very big heart.",
    "The jokes land with a dull thud.",
    "Every scene is beautifully shot.",
    "The plot makes no sense at all.",
    "I laughed until my sides hurt.",
    "It drags on long after the story ends.",
    "Her best performance in years.",
    "The dialogue is wooden and the score is worse.",
    "Not bad at all, actually.",
    "Not nearly as clever as it thinks.",
    "The soup was cold and the waiter was rude.",
    "This little hotel exceeded every hope.",
    "The battery died after two days.",
    "Setup took a minute and it just works.",
    "Slow at first, but worth the wait.",
    "Pretty to look at, but empty.",
    "It was fine, I suppose.",
    "I have seen worse, but not often.",
]


def load_model() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    model = import_transformers().AutoModelForSequenceClassification.from_pretrained(NAME)
    ones = torch.ones(1, 8, dtype=torch.long)
    return model, {"input_ids": ones, "attention_mask": ones}


def load_sentences() -> list[torch.Tensor]:
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(NAME)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    return [batch["input_ids"], batch["attention_mask"]]


if __name__ == "__main__":
    run_and_report(load_model, load_sentences, SENTENCES, ["negative", "positive"].__getitem__)

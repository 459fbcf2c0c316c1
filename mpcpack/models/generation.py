"""Continues a prompt token by token, with nothing opened on the way."""

import math
import numbers
import sys
from typing import Any

import crypten
import torch

from mpcpack.models import language
from mpcpack.models.graph import ConvertedModel
from mpcpack.models.sampling import next_tokens
from mpcpack.runtime.environment import shows_progress
from mpcpack.secret import layout
from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.comparisons import equal, negation, truth
from mpcpack.secret.scales import lift
from mpcpack.secret.values import Value, is_secret

_BAR_WIDTH = 30


def generate(
    model: crypten.nn.Module,
    input_ids: Any,
    *,
    max_new_tokens: int,
    attention_mask: Any = None,
    temperature: float = 0,
    top_k: int | None = None,
) -> Any:
    """Returns the prompt and `max_new_tokens` more as one secret, of shape [batch, tokens].

    Every party calls it, with a language model from `share_model`. `input_ids` and `attention_mask`
    are each a secret, or a torch tensor that is the same on every party. Padding may be on either
    side. At `temperature` 0 each token is the likeliest; above it, it is drawn in secret, from the
    `top_k` likeliest if that is given. No party learns a token, so none ends the text early.
    """
    _check_model(model)
    _check_settings(max_new_tokens, temperature, top_k)
    language.check_tokens(input_ids, attention_mask)
    language.check_length(model.program, input_ids.shape[1] + max_new_tokens - 1)
    with crypten.no_grad(), torch.no_grad():
        text = [input_ids]
        tokens, mask, positions = input_ids, None, None
        cache = language.empty_cache(model.program, len(input_ids), in_blocks=model.encrypted)
        if attention_mask is None:
            attention_mask = _mask_of_padding(model, input_ids)
        if attention_mask is not None:
            tokens, mask = _padded_on_the_left(input_ids, attention_mask)
        for done in range(max_new_tokens):
            _show_progress(done, max_new_tokens)
            if mask is not None:
                positions = language.positions_without_padding(mask, tokens.shape[1])
            logits, cache = model(tokens, mask, positions, cache, logits_to_keep=1).values()
            tokens = next_tokens(logits[:, -1], temperature, top_k).unsqueeze(1)
            text.append(tokens)
            if mask is not None:
                mask = layout.concat([mask, torch.ones(len(mask), 1, dtype=torch.int64)], 1)
        _show_progress(max_new_tokens, max_new_tokens)
        text = [lift(part) for part in text] if model.encrypted else text
        return layout.concat(text, 1)


def _check_model(model: Any) -> None:
    if isinstance(model, torch.nn.Module):
        raise TypeError(
            f"generate() cannot run a torch {type(model).__name__}. "
            "Pass what share_model(model, src=...) returns."
        )
    if not isinstance(model, ConvertedModel) or not language.is_language_model(model.program):
        raise TypeError(
            "generate() needs a transformers causal language model with its cache. "
            "Pass one to share_model() without a dummy_input, and pass the result here."
        )


def _check_settings(max_new_tokens: Any, temperature: Any, top_k: Any) -> None:
    if not isinstance(max_new_tokens, numbers.Integral) or max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must be a whole number from 0, not {max_new_tokens!r}.")
    if not isinstance(temperature, numbers.Real) or not 0 <= float(temperature) < math.inf:
        raise ValueError(f"temperature must be a number from 0, not {temperature!r}.")
    if top_k is not None and (not isinstance(top_k, numbers.Integral) or top_k < 1):
        raise ValueError(f"top_k must be None or a whole number from 1, not {top_k!r}.")


def _mask_of_padding(model: ConvertedModel, ids: Value) -> Value:
    _, token = model.program.arguments.get(language.PADDING_TOKEN, (None, None))
    return None if token is None else negation(equal(ids, token))


def _padded_on_the_left(ids: Value, mask: Value) -> tuple[Value, Value]:
    """Moves each row's real tokens to its end, where the new ones follow them."""
    real = truth(mask) if is_secret(mask) else mask.bool().long()
    count = ids.shape[1]
    place = add(sub(real.cumsum(1), layout.total(real, [1])), count - 1)
    moves = mul(equal(place.unsqueeze(1), torch.arange(count)[:, None]), real.unsqueeze(1))
    return mul(moves, ids.unsqueeze(1)).sum(2), moves.sum(2)


def _show_progress(done: int, total: int) -> None:
    """One line, which a rank's output can carry: it is rewritten in place, and wiped at the end."""
    if total and shows_progress():
        bar = "#" * (_BAR_WIDTH * done // total)
        line = f"generating [{bar:{_BAR_WIDTH}}] {done}/{total} tokens"
        print(line if done < total else " " * len(line), end="\r", file=sys.stderr, flush=True)

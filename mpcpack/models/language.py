"""How a converted language model is called. Nothing here needs transformers.

Its graph always takes a mask, positions and a cache, so that one graph serves a prompt and each
token after it. A call may leave those out, as in transformers.
"""

from typing import Any

import torch

from mpcpack.models.operators.caches import Blocks
from mpcpack.models.program import Program
from mpcpack.models.signatures import assemble, is_tensor
from mpcpack.secret.arithmetic import sub
from mpcpack.secret.layout import narrow
from mpcpack.secret.values import Value, is_secret

# Constants among a language model's arguments, under names that no parameter can have.
LONGEST = "language.longest"  # how many positions the model has, or None
SKIPS_PADDING = "language.skips_padding"  # whether its default positions do
PADDING_TOKEN = "language.padding_token"  # what `generate` masks if it is given no mask, or None


def is_language_model(program: Program) -> bool:
    return LONGEST in program.arguments


def check_length(program: Program, tokens: int) -> None:
    """A secret position that is out of range could not raise."""
    longest = program.arguments[LONGEST][1]
    if longest is not None and tokens > longest:
        raise ValueError(f"That makes {tokens} tokens, but the model has {longest} positions.")


def check_tokens(input_ids: Value, attention_mask: Value, cached: int = 0) -> None:
    if not is_tensor(input_ids) or input_ids.dim() != 2 or 0 in input_ids.shape:
        found = list(input_ids.shape) if is_tensor(input_ids) else type(input_ids).__name__
        raise ValueError(f"input_ids must be a tensor of shape [batch, tokens], not {found}.")
    shape = [len(input_ids), cached + input_ids.shape[1]]
    if attention_mask is not None and list(getattr(attention_mask, "shape", ())) != shape:
        raise ValueError(
            f"attention_mask must be a tensor of shape {shape}, with one entry for each token"
            f"{', the cached ones too' if cached else ''}."
        )


def positions_without_padding(mask: Value, count: int) -> Value:
    """For each of the last `count` tokens, how many real ones come before it."""
    mask = mask if is_secret(mask) else mask.long()
    return narrow(sub(mask.cumsum(1), mask), 1, mask.shape[1] - count, count)


def empty_cache(program: Program, batch: int, in_blocks: bool = False) -> Any:
    shapes: dict[str, Any] = {entry.name: entry.shape for entry in program.inputs}
    empty = {n: torch.zeros(batch, s[1], 0, s[3]) for n, s in shapes.items() if len(s) == 4}
    appended = [step.inputs[0] for step in program.steps if step.op == "mpcpack::CacheAppend"]
    blocks = {name: Blocks([empty[name]]) for name in appended if in_blocks}
    return assemble(program.arguments["past_key_values"], empty | blocks)


def language_model_call(
    program: Program,
    /,
    input_ids: Value,
    attention_mask: Value = None,
    position_ids: Value = None,
    past_key_values: Any = None,
    logits_to_keep: int = 0,
    use_cache: bool | None = None,
) -> dict[str, Any]:
    """All the arguments of the graph. It returns its cache whatever `use_cache` says."""
    if not isinstance(past_key_values, tuple | list | None):
        raise TypeError(
            "past_key_values must be what this model returned: keys and values for each layer, "
            f"not a {type(past_key_values).__name__}."
        )
    cached = past_key_values[0][0].shape[2] if past_key_values else 0
    check_tokens(input_ids, attention_mask, cached)
    batch, count = input_ids.shape
    check_length(program, cached + count)
    if attention_mask is None:
        attention_mask = torch.ones(batch, cached + count, dtype=torch.int64)
    if position_ids is None and program.arguments[SKIPS_PADDING][1]:
        position_ids = positions_without_padding(attention_mask, count)
    elif position_ids is None:
        position_ids = torch.arange(cached, cached + count).expand(batch, count)
    return {
        "input_ids": input_ids,
        "attention_mask": attention_mask,
        "position_ids": position_ids,
        "past_key_values": past_key_values or empty_cache(program, batch),
        "logits_to_keep": torch.arange(count)[-logits_to_keep:],
    }

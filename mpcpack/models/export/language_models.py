"""Traces a transformers causal language model with its cache as plain tensors."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mpcpack.errors import ConversionError
from mpcpack.models import language, signatures
from mpcpack.models.export.intercepting import quietly
from mpcpack.models.export.tracing import Traceable

# Each is a batch size, a number of new tokens, and a number of cached ones.
_TRACED = (2, 3, 4)
_OTHER_SIZES = [(1, 1, 6), (3, 5, 0)]
_LONGEST_TRIAL = 2048
_USUAL_ARGUMENTS = {"input_ids", "attention_mask", "position_ids", "use_cache"}
_LENGTH_SETTINGS = (
    "max_position_embeddings",
    "max_seq_len",
    "max_sequence_length",
    "max_target_positions",
)


def _cache_argument(model: nn.Module) -> str | None:
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), None)


def wants_cache(model: Any, dummy_input: Any) -> bool:
    """Whether this is a causal language model, and would return its cache for such an input."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return False
    if not model.can_generate() or model.config.is_encoder_decoder or not _cache_argument(model):
        return False
    if dummy_input is None:
        return True
    named = dummy_input if isinstance(dummy_input, Mapping) else {}
    only_ids = not isinstance(dummy_input, tuple | list) or len(dummy_input) == 1
    uses_cache = named.get("use_cache", getattr(model.config, "use_cache", True))
    return bool(uses_cache) and only_ids and set(named) <= _USUAL_ARGUMENTS


def _longest(model: Any) -> int | None:
    """How many tokens the model takes. Rotary frequencies that change with the length are fixed at
    those for short texts, and set a limit of their own: a change would void the cache.
    """
    config = model.config.get_text_config()
    limits = [getattr(config, name, None) for name in _LENGTH_SETTINGS]
    for layer in model.modules():
        kinds = getattr(layer, "rope_type", {})
        for part, kind in kinds.items() if isinstance(kinds, dict) else [("", kinds)]:
            if kind == "longrope" or "dynamic" in str(kind):
                prefix, settings = part and f"{part}_", layer.config.rope_parameters
                setattr(layer, f"{prefix}inv_freq", getattr(layer, f"{prefix}original_inv_freq"))
                layer.rope_type = layer.rope_type | {part: "default"} if part else "default"
                if kind == "longrope":
                    limits.append(settings.get(part, settings)["original_max_position_embeddings"])
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def _padding_token(model: Any) -> int | None:
    """The token that transformers masks in a prompt with no mask: none that also ends a text."""
    padding, ends = model.generation_config.pad_token_id, model.generation_config.eos_token_id
    return None if padding in (ends if isinstance(ends, list | tuple) else [ends]) else padding


class TraceableLanguageModel(Traceable):
    """Eager attention is traced, which neither branches on the mask nor rescales the cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, None)
        for name in self.roles:
            # Rotary frequencies follow from the configuration, and need more digits than 16 bits.
            if name.endswith("inv_freq") and self.roles[name] == "buffer":
                self.roles[name] = "setting"
        self.roles |= {name: "cache" for name, x in self.inputs.items() if x.dim() == 4}

    def _dummy_arguments(self, dummy_input: None) -> tuple[dict[str, Any], int]:
        root = self.root
        if not hasattr(root, "set_attn_implementation"):
            raise ConversionError(
                "This transformers is too old for a cache. Install transformers 5."
            )
        self._longest = _longest(root)
        self._vocabulary = root.get_input_embeddings().weight.shape[0]
        self._cache_argument = _cache_argument(root)
        try:
            with torch.no_grad(), quietly():
                root.set_attn_implementation("eager")
                first = self._step(torch.zeros(1, 1, dtype=torch.int64), past_key_values=())
                self._cache_shapes = [[x.shape for x in pair] for pair in first.past_key_values]
                skips_padding = self._skips_padding()
                arguments = self._example(*_TRACED)
        except Exception as error:  # the model's own code, which may fail in any way
            raise ConversionError(
                f"{type(root).__name__} does not run on token ids and a cache of keys and values "
                f"({type(error).__name__}: {error}). To convert it for single calls, pass a "
                "dummy_input such as {'input_ids': ids, 'use_cache': False}."
            ) from error
        return arguments | {
            language.LONGEST: self._longest,
            language.SKIPS_PADDING: skips_padding,
            language.PADDING_TOKEN: _padding_token(root),
        }, 0

    def _example(self, batch: int, count: int, cached: int) -> dict[str, Any]:
        mask = torch.ones(batch, cached + count, dtype=torch.int64)
        mask[-1, :2] = 0
        return {
            "input_ids": torch.randint(self._vocabulary, (batch, count)),
            "attention_mask": mask,
            "position_ids": language.positions_without_padding(mask, count),
            "past_key_values": tuple(
                tuple(torch.rand(batch, heads, cached, width) for _, heads, _, width in pair)
                for pair in self._cache_shapes
            ),
            "logits_to_keep": torch.arange(count)[1 - count :],
        }

    def _skips_padding(self) -> bool:
        """How the model numbers its tokens when it is given no positions."""
        example = self._example(1, 5, 0)
        given = {name: example[name] for name in ("input_ids", "attention_mask")}
        own = self.root(**given, use_cache=False).logits[:, -1]
        errors = [
            (self._step(**given, position_ids=ids, past_key_values=()).logits[:, -1] - own).norm()
            for ids in (torch.arange(5)[None], example["position_ids"])
        ]
        if not min(errors) <= 1e-4 * own.norm():
            raise ValueError("its positions do not count from zero")
        return bool(errors[1] < errors[0])

    def _step(self, input_ids: Tensor, past_key_values: Any, **others: Any) -> Any:
        # Made without the configuration, it keeps every token, and the mask slides any window.
        cache = sys.modules["transformers"].DynamicCache()
        for index, (keys, values) in enumerate(past_key_values):
            cache.update(keys, values, index)
            cache.layers[index].keys, cache.layers[index].values = keys, values  # not its copies
        others[self._cache_argument or ""] = cache
        logits = self.root(input_ids=input_ids, use_cache=True, **others).logits
        if not cache.layers:
            raise ValueError("it left the cache empty")
        pairs = tuple((layer.keys, layer.values) for layer in cache.layers)
        return signatures.Record(logits=logits, past_key_values=pairs)

    def _call(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        del kwargs[language.LONGEST], kwargs[language.SKIPS_PADDING], kwargs[language.PADDING_TOKEN]
        return self._step(**kwargs)

    def other_inputs(self) -> list[list[Tensor]]:
        """Generation needs every size to be free, and they cannot be varied one axis at a time."""
        trials = []
        # A branch at the very last position, as in max(0, room), may well compute the same.
        longest = self._longest if self._longest and self.findings.conditions else 0
        last = [(1, 1, longest - 1)] if 8 <= longest <= _LONGEST_TRIAL else []
        for sizes in _OTHER_SIZES + last:
            tensors: dict[str, Tensor] = {}
            signatures.describe(self._example(*sizes), "", tensors)
            trials.append(list(tensors.values()))
        return trials

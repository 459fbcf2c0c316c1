"""Codecs applied one after another."""

from itertools import combinations
from typing import Any

from mpcpack.weights.chain import MAX_STAGES, encode_stages
from mpcpack.weights.codec import Codec, stages_of

# What a stage hides from the stages after it, which would then quietly do nothing.
_NEEDS_FLOATS = {"noise", "ckks", "bfloat16", "int8", "qsgd"}
_HIDES_FROM = {"ckks": {"noise", "ckks"}} | dict.fromkeys(("int8", "qsgd", "zstd"), _NEEDS_FLOATS)


class Pipeline(Codec):
    """Codecs applied in order: `Pipeline(a, b)` or `Pipeline([a, b])`."""

    _members = property(lambda self: self.codecs)  # as a key, a pipeline stands for these

    def __init__(self, *codecs: Any) -> None:
        if len(codecs) == 1 and isinstance(codecs[0], list | tuple):
            codecs = tuple(codecs[0])
        self.codecs = codecs
        stages = self._stages()
        if len(stages) > MAX_STAGES:
            raise ValueError(f"A pipeline has at most {MAX_STAGES} stages, not {len(stages)}.")
        for first, second in combinations(stages, 2):
            if second._stage in _HIDES_FROM.get(first._stage, ()):
                raise ValueError(
                    f"{second} cannot follow {first}, which hides the values from it. Order the "
                    "stages as noise, Ckks, one of BFloat16, Int8 and Qsgd, then Zstd."
                )

    def __repr__(self) -> str:
        return f"Pipeline({', '.join(map(repr, self.codecs))})"

    def _stages(self) -> list[Codec]:
        return [stage for codec in self.codecs for stage in stages_of(codec)]


def encode_to_values(codec: Any, data: Any) -> dict[str, Any]:
    """Plain values that hold the encoded data and its chain, for another document to embed."""
    return encode_stages(Pipeline(codec)._stages(), data)

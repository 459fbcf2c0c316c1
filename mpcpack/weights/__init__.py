"""Weights and features made smaller, noised, encrypted or stripped for shipping."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from mpcpack._lazy import lazy_names as _lazy_names

if _TYPE_CHECKING:
    from mpcpack.weights.averaging import average
    from mpcpack.weights.batches import as_tensors, split_samples
    from mpcpack.weights.chain import decode
    from mpcpack.weights.ckks import Ckks
    from mpcpack.weights.codec import Codec
    from mpcpack.weights.declassifying import declassify
    from mpcpack.weights.deltas import apply_delta, create_delta
    from mpcpack.weights.lossless import Zstd
    from mpcpack.weights.lossy import BFloat16, Int8, Qsgd
    from mpcpack.weights.pipeline import Pipeline
    from mpcpack.weights.privacy import Gaussian, Laplace, RandomizedResponse

__all__ = [
    "BFloat16",
    "Ckks",
    "Codec",
    "Gaussian",
    "Int8",
    "Laplace",
    "Pipeline",
    "Qsgd",
    "RandomizedResponse",
    "Zstd",
    "apply_delta",
    "as_tensors",
    "average",
    "create_delta",
    "declassify",
    "decode",
    "split_samples",
]

__getattr__ = _lazy_names(
    __name__,
    {
        "averaging": "average",
        "batches": "as_tensors split_samples",
        "chain": "decode",
        "ckks": "Ckks",
        "codec": "Codec",
        "declassifying": "declassify",
        "deltas": "apply_delta create_delta",
        "lossless": "Zstd",
        "lossy": "BFloat16 Int8 Qsgd",
        "pipeline": "Pipeline",
        "privacy": "Gaussian Laplace RandomizedResponse",
    },
)


def __dir__() -> list[str]:
    return list(__all__)

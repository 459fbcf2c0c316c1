"""The ONNX operators that a converted model may use. Importing a module registers its own."""

from mpcpack.models.operators import (  # noqa: F401
    activations,
    caches,
    convolution,
    elementwise,
    indexing,
    integers,
    linear,
    normalization,
    pooling,
    recurrent,
    reductions,
    resize,
    shapes,
)
from mpcpack.models.operators.registry import OPERATORS, Context

__all__ = ["OPERATORS", "Context"]

"""The ONNX operators that a converted model may use. Importing a module registers its own.

They only translate: to torch's functions, or straight to the primitives behind those in secret/.
A secret's own methods and operators are not used, since on CrypTen's engine they are CrypTen's.
"""

from mpcpack.models.operators import (  # noqa: F401
    activations,
    caches,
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

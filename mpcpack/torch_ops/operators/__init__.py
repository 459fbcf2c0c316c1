"""The rules and primitives. Importing a module registers its own."""

from mpcpack.torch_ops.operators import (  # noqa: F401
    arithmetic,
    curves,
    indexing,
    layers,
    linear,
    logic,
    losses,
    ordering,
    randomness,
    reductions,
)

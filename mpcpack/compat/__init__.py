"""All repairs and speed-ups to CrypTen. Nothing else in mpcpack patches CrypTen or torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from mpcpack.compat import handovers, importing, starting, stubs, tensor_pickling  # noqa: F401
from mpcpack.compat.patching import active_patches, apply_patches, skipped_patches

__all__ = ["active_patches", "handovers", "repairing", "skipped_patches"]

# The modules that register patches. Of two repairs to one thing, the later wraps the earlier.
_PATCHES = {
    "fast": ("config", "shares", "kernels", "submodules"),
    "files": ("config", "unpickling", "loading", "tuple_cache"),
    "launching": ("masks", "forked_parties"),
    "tensors": ("engine", "limits", "encoding", "precision", "operations"),
    "autograd": ("graph", "parameters", "recording", "layers", "losses", "functions"),
    "calls": ("torch_calls", "methods"),
    "torch_training": ("patches",),
}


@contextmanager
def repairing() -> Iterator[None]:
    """Surrounds the import of the `crypten` package."""
    with importing.missing_torch_modules(), importing.old_escapes_allowed():
        yield
    for topic, modules in _PATCHES.items():
        for module in modules:
            import_module(f"{__name__}.{topic}.{module}")
    apply_patches()

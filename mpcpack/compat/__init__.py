"""All repairs and speed-ups to CrypTen. Nothing else in mpcpack patches CrypTen or torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from mpcpack.compat import handovers, importing, starting, stubs, tensor_pickling  # noqa: F401
from mpcpack.compat.patching import active_patches, apply_patches, intercept, skipped_patches

__all__ = ["active_patches", "handovers", "intercept", "repairing", "skipped_patches"]

# Each lists its patches in `patches.py`. A later repair wraps an earlier one.
_TOPICS = ("fast", "config", "files", "tensors", "autograd", "calls", "torch_training")


@contextmanager
def repairing() -> Iterator[None]:
    """Surrounds the import of the `crypten` package."""
    with importing.missing_torch_modules(), importing.old_escapes_allowed():
        yield
    for topic in _TOPICS:
        import_module(f"{__name__}.{topic}.patches")
    apply_patches()

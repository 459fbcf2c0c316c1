"""All repairs and speed-ups to CrypTen. Nothing else in mpcpack patches CrypTen or torch."""

from collections.abc import Iterator
from contextlib import contextmanager

from mpcpack.compat import handovers, importing, speedups  # noqa: F401
from mpcpack.compat.patching import active_patches, apply_patches, intercept

__all__ = ["active_patches", "handovers", "intercept", "repairing"]


@contextmanager
def repairing() -> Iterator[None]:
    """Surrounds the import of the `crypten` package."""
    with importing.missing_torch_modules():
        yield
    apply_patches()

"""Turns whatever a damaged file makes fail into an error about that file."""

from collections.abc import Iterator
from contextlib import contextmanager

from mpcpack.errors import ConversionError, PackError


@contextmanager
def blaming(
    kind: type[Exception], subject: str, advice: str = "Fetch or write it again."
) -> Iterator[None]:
    """A checksum does not vouch for a structure, and in protobuf any field may hold nonsense."""
    try:
        yield
    except (kind, OSError, ImportError, MemoryError):
        raise
    except (ConversionError, PackError) as error:
        raise kind(str(error)) from error
    except Exception as error:
        reason = f"{type(error).__name__}: {error!s:.200}"
        raise kind(f"The {subject} is malformed ({reason}). {advice}") from error

"""Every error that mpcpack raises on its own account."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class MpcpackError(Exception):
    """The base of mpcpack's errors."""


class PackError(MpcpackError, ValueError):
    """Packed bytes are damaged, too large, of the wrong kind, or do not fit their target."""


class ConversionError(MpcpackError, ValueError):
    """A model cannot become a CrypTen model."""


class RefusedElsewhere(MpcpackError, ValueError, TypeError):
    """Another party's input was refused. Only that party is told why, with either kind of error."""


class PartyError(MpcpackError):
    """A party failed.

    `rank` is the party that failed first; the dealer's rank is the world size. If that party
    raised, its exception is `__cause__`.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class PartyTimeout(PartyError):
    """The parties did not finish in time."""


class RangeError(PartyError, OverflowError):
    """A secret result does not fit the ring, or an operand is one that torch refuses."""


class DesyncError(PartyError):
    """The parties stopped running the same protocol."""


@contextmanager
def explaining(prefix: str, caught: Any, kind: type[Exception] | None = None) -> Iterator[None]:
    """Puts the prefix before the message of such an error, which may become another `kind`."""
    try:
        yield
    except caught as error:
        raise (kind or caught)(f"{prefix}{error}") from error.__cause__


@contextmanager
def blaming(
    subject: str, kind: type[Exception] = PackError, advice: str = "Fetch or write it again."
) -> Iterator[None]:
    """For reading what came from outside: a checksum does not vouch for a structure."""
    try:
        yield
    except (kind, OSError, ImportError, MemoryError):
        raise
    except (ConversionError, PackError) as error:
        raise kind(str(error)) from error
    except Exception as error:
        cause = f"{type(error).__name__}: {error!s:.200}".partition("\n")[0]
        raise kind(f"{subject} is damaged or malformed ({cause}). {advice}") from error

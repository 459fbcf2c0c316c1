"""Every error that mpcpack raises on its own account."""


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

"""The five operations on additive shares, and the maths that stands on them. See docs/engine.md.

    powers, statistics, public_factors ──> Operations ──> with_dealer | two_party ──> the wire

A protocol is a function of an `Operations` and of NumPy arrays of shares.
"""

from mpcpack.protocols.operations import Operations, Share
from mpcpack.protocols.providers import current

__all__ = ["Operations", "Share", "current"]

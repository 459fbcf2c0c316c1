"""What the mailbox needs from a way to move bytes."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

Bytes = np.ndarray  # flat uint8
Message = tuple[bytes, Bytes]  # a header and a body


class _LinkFault(ConnectionError):
    @property
    def peer(self) -> int:
        return int(self.args[0])


class LinkLost(_LinkFault):
    """The connection to a peer broke. That follows from a failure and is never its cause."""

    def __str__(self) -> str:
        return f"the connection to rank {self.peer} broke"


class LinkDamaged(_LinkFault):
    """Bytes from or to a peer failed TLS's integrity check."""

    def __str__(self) -> str:
        return f"bytes were altered on the link with rank {self.peer}"


class Transport(Protocol):
    """Ordered messages to and from one peer."""

    def send(self, header: bytes, parts: Sequence[Bytes]) -> None:
        """Starts a message without waiting. The parts must stay unchanged until `settle`."""

    def receive(self) -> Message:
        """Waits for the next message. The body is the caller's, and aligned for any dtype."""

    def backlog(self) -> int:
        """How many messages in all the peer must take before `settle` returns; 0 for none."""
        return 0

    def settle(self) -> None:
        """Waits until the peer has taken enough for this side to go on."""
        return

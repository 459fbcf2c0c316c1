"""What the mailbox needs from a way to move bytes."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

Bytes = np.ndarray  # flat uint8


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
    """Ordered messages between each pair of processes. A message is a header and a body."""

    def send(self, peer: int, header: bytes, parts: Sequence[Bytes]) -> None:
        """Starts a message without waiting. The parts must stay unchanged until `settle`."""

    def receive(self, peer: int) -> tuple[bytes, Bytes]:
        """Waits for the next message. The body is the caller's, and aligned for any dtype."""

    def backlog(self, peer: int) -> int:
        """How many messages in all the peer must take before `settle` returns; 0 for none."""

    def settle(self, peer: int) -> None:
        """Waits until the peer has taken enough for this side to go on."""

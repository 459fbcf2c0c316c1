"""How much memory a peer's next message may take, for a transport that does not trust its peers."""

from collections import Counter

from mpcpack.wire.transports.interface import Bytes

EARLY_BYTES = 256 << 20
_OVERHEAD_BYTES = 512  # so that empty messages count too


class Oversize(RuntimeError):
    """A message was refused before its body was read."""

    def __init__(self, message: str, header: bytes = b"") -> None:
        super().__init__(message)
        self.header = header


class Allowance:
    """The message that a step waits for may have the size that the step expects.

    One that comes before its step has no known size yet. Those of one peer share EARLY_BYTES, and
    the room of this rank's open irecvs.
    """

    def __init__(self) -> None:
        self.due: tuple[int, bytes, int] | None = None  # peer, lane, size
        self.offered = 0
        self._held: Counter[int] = Counter()

    def check(self, peer: int, header: bytes, size: int) -> None:
        due = self.due
        if due is not None and due[0] == peer and header.startswith(due[1]):
            if size > due[2]:
                raise Oversize(
                    f"Rank {peer} sent a message of {size:,} bytes where at most {due[2]:,} were "
                    "expected. Run with checks=True to see where the parties went separate ways.",
                    header,
                )
        elif self._held[peer] + size > EARLY_BYTES + self.offered:
            raise Oversize(
                f"Rank {peer} sent a message of {size:,} bytes that nothing here waits for, and "
                f"only {EARLY_BYTES >> 20} MiB are kept for later. Call recv or irecv first.",
                header,
            )

    def hold(self, peer: int, header: bytes, body: Bytes) -> None:
        self._held[peer] += _OVERHEAD_BYTES + len(header) + len(body)

    def release(self, peer: int, header: bytes, body: Bytes) -> None:
        self._held[peer] -= _OVERHEAD_BYTES + len(header) + len(body)

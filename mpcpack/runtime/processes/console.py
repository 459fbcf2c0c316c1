"""Where the ranks' output goes, and where a debugger in a rank gets its commands."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

Stream = Literal["stdout", "stderr"]


class Console:
    """Passes whole lines to the caller's own streams, so a notebook shows them in the cell."""

    def __init__(self) -> None:
        self._unfinished: dict[tuple[int, Stream], list[str]] = {}

    def write(self, rank: int, stream: Stream, text: str) -> None:
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if end:
            begun = self._unfinished.pop((rank, stream), [])
            self.show(rank, stream, "".join([*begun, text[:end]]))
        if end < len(text):
            self._unfinished.setdefault((rank, stream), []).append(text[end:])

    def flush(self) -> None:
        for key in list(self._unfinished):
            self.show(*key, "".join(self._unfinished.pop(key)))

    def show(self, rank: int, stream: Stream, text: str) -> None:
        if (target := getattr(sys, stream)) is None:
            return
        try:
            target.write(text)
        except UnicodeEncodeError:
            target.write(text.encode("ascii", "backslashreplace").decode())
        target.flush()

    def notice(self, rank: int, value: Any) -> None:
        """Receives what a rank passed to `uplink.send_notice`."""

    def answer(self, rank: int, question: Any) -> Any:
        """Returns a plain value for a rank that called `uplink.ask`."""

    @contextmanager
    def debugging(self, rank: int) -> Iterator[None]:
        """Surrounds one stop of a rank's debugger."""
        yield

    def prompt(self, rank: int, text: str) -> str | None:
        """Shows a debugger's output, and returns the user's next line or None at its end."""
        shown, _, prompt = text.rpartition("\n")
        if shown:
            self.show(rank, "stdout", shown + "\n")
        try:
            return input(prompt)
        except (EOFError, OSError):
            return None

"""Text for a terminal."""

from collections.abc import Container, Sequence


def printable(text: str) -> str:
    """For what comes from a file or another host, and must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def table(rows: Sequence[Sequence[str]], gap: str = "  ", right: Container[int] = ()) -> list[str]:
    """A line for each row. The columns with the numbers in `right` are flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{'>' if place in right else '<'}{width}" for place, width in enumerate(widths)]
    return [gap.join(map(format, row, forms)).rstrip() for row in rows]

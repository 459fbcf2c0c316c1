"""Variables that have a value for a while, or in a closure."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CellType
from typing import Any


@contextmanager
def holding(owner: object, /, **values: Any) -> Iterator[None]:
    """Inside the block the owner's attributes have these values."""
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def contents(cell: CellType) -> Any:
    """None for a variable that has no value yet."""
    with suppress(ValueError):
        return cell.cell_contents

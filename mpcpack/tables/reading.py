"""An owner's checks of its own table. No message here holds a value, so that each may be logged."""

import math
import sys
import unicodedata
from collections.abc import Hashable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import torch

from mpcpack.protocols.operations import LIMIT

_DTYPES = {"b": torch.bool, "i": torch.int64, "u": torch.int64, "f": torch.float64}


class Outline(NamedTuple):
    """All that the other parties are told of a table."""

    rows: int
    key_columns: int
    ignore_case: bool
    dtypes: dict[Hashable, torch.dtype]


class Table(NamedTuple):
    outline: Outline
    keys: list[str]  # one text for all of a row's key columns, or "" if it matches nothing
    columns: list[np.ndarray]  # in the ring
    repeats: bool


def read(table: Any, on: Any, ignore_case: bool, bits: int) -> Table:
    if not (isinstance(table, Mapping) or (hasattr(table, "items") and hasattr(table, "columns"))):
        kind = type(table).__name__
        raise TypeError(f"join_tables takes a DataFrame, a dict of columns or None, not a {kind}.")
    given: dict[Hashable, Any] = {}
    for name, column in table.items():
        if name in given:
            raise ValueError(f"The table has two columns named {name!r}. Rename or drop one.")
        if not hasattr(column, "__len__") or isinstance(column, str | bytes | Mapping | set):
            raise TypeError(
                f"Column {name!r} must be a list or an array, with a cell for each row."
            )
        given[name] = column
    if len({len(column) for column in given.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in given.items())
        raise ValueError(f"The columns must have as many rows each, but {lengths}.")
    names = list(dict.fromkeys(on if isinstance(on, list | tuple) else [on])) or [None]
    if missing := [name for name in names if name not in given]:
        raise ValueError(
            f"The table has no key column {missing[0]!r}, only {list(given)}. Name one of those "
            "with `on`. If the keys are a DataFrame's index, call reset_index() first."
        )
    parts = [_key_texts(name, given.pop(name), ignore_case) for name in names]
    keys = (
        parts[0] if len(parts) == 1 else [ascii(row) * all(row) for row in zip(*parts, strict=True)]
    )
    repeats = len(set(keys) - {""}) < len(keys) - keys.count("")
    columns = {name: _numbers(name, column) for name, column in given.items()}
    dtypes = {name: _DTYPES[column.dtype.kind] for name, column in columns.items()}
    encoded = [_encoded(name, column, bits) for name, column in columns.items()]
    return Table(Outline(len(keys), len(names), ignore_case, dtypes), keys, encoded, repeats)


def _cells(column: Any) -> list[Any]:
    is_times = isinstance(column, np.ndarray) and column.dtype.kind in "mM"  # these would be ints
    return column.tolist() if hasattr(column, "tolist") and not is_times else list(column)


def _is_empty(cell: Any) -> bool:
    pandas = sys.modules.get("pandas")
    is_nan = isinstance(cell, float | np.floating) and math.isnan(cell)
    return cell is None or is_nan or (pandas is not None and cell is pandas.NA)


def _key_text(name: Hashable, cell: Any) -> str:
    if isinstance(cell, str):
        return unicodedata.normalize("NFKC", cell).strip()
    if isinstance(cell, int | np.integer) and not isinstance(cell, bool):
        return str(Decimal(int(cell)))  # an int itself refuses to print many digits
    if _is_empty(cell):
        return ""
    if isinstance(cell, float | np.floating):
        raise ValueError(
            f"The key column {name!r} holds floats, which drop the digits of long ids. pandas "
            f"makes them of whole numbers with an empty cell: read it with dtype={{{name!r}: str}}."
        )
    raise ValueError(
        f"The key column {name!r} holds a {type(cell).__name__}, but keys are text or whole "
        "numbers. Convert it to text, in the same way on every party."
    )


def _key_texts(name: Hashable, column: Any, ignore_case: bool) -> list[str]:
    texts = [_key_text(name, cell) for cell in _cells(column)]
    if not ignore_case:
        return texts
    folded = [unicodedata.normalize("NFKC", text.casefold()) for text in texts]
    if len(set(folded)) < len(set(texts)):
        raise ValueError(
            f"The key column {name!r} has keys that differ only in letter case. If they are "
            "different keys, pass ignore_case=False on every party. If not, write them alike, "
            "as with str.lower()."
        )
    return folded


def _numbers(name: Hashable, column: Any) -> np.ndarray:
    is_typed = isinstance(getattr(column, "dtype", None), np.dtype) and column.dtype.kind in "biuf"
    values = np.asarray(column) if is_typed and not np.ma.is_masked(column) else None
    if values is None:
        cells = [math.nan if _is_empty(cell) else cell for cell in _cells(column)]
        for cell in cells:
            if not isinstance(cell, int | float | Decimal | np.integer | np.floating | np.bool_):
                kind = "text" if isinstance(cell, str) else f"a {type(cell).__name__}"
                raise ValueError(
                    f"Column {name!r} holds {kind}, and only numbers and bools can be secret. Drop "
                    "it or code it as numbers, as with pandas.to_numeric or pandas.get_dummies."
                )
        values = np.array(cells)
    if values.ndim != 1:
        raise ValueError(f"Column {name!r} has {values.ndim} axes. Pass each column by itself.")
    return values.astype(np.float64) if values.dtype.kind in "fO" else values


def _encoded(name: Hashable, values: np.ndarray, bits: int) -> np.ndarray:
    if (is_empty := np.isnan(values)).any():
        raise ValueError(
            f"Column {name!r} has an empty cell at position {is_empty.argmax()}, and a secret "
            "cannot be empty. Drop such rows with dropna(), or give them a number with fillna()."
        )
    limit = LIMIT >> bits if values.dtype.kind == "f" else LIMIT
    if len(values) and max(values.max().item(), -values.min().item()) >= limit:
        raise ValueError(
            f"Column {name!r} has a value of {limit:.2g} or more in size, which a secret cannot "
            "hold. Give it in larger units."
        )
    return (np.rint(values * 2.0**bits) if values.dtype.kind == "f" else values).astype(np.int64)

"""The file of recorded costs, and the limits that it and the marker put on a test."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from mpcpack.wire.cost import Cost

Record = dict[str, int]  # world_size, rounds and bytes
_KIND, _VERSION = "mpcpack test costs", 1
_FIELDS = {"world_size", "rounds", "bytes"}


def _is_record(record: Any) -> bool:
    if not isinstance(record, dict) or not record.keys() >= _FIELDS:
        return False
    return all(type(record[name]) is int for name in _FIELDS)


def load(path: Path) -> dict[str, Record]:
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise pytest.UsageError(f"{path} does not exist. Make it with --mpc-cost-save.") from None
    except (OSError, ValueError) as error:
        raise pytest.UsageError(f"{path} is not a file of test costs: {error}") from None
    if not isinstance(document, dict) or document.get("kind") != _KIND:
        raise pytest.UsageError(f"{path} is not a file of test costs.")
    if document.get("version") != _VERSION:
        raise pytest.UsageError(
            f"{path} has version {document.get('version')!r}, and this mpcpack reads version "
            f"{_VERSION}. Upgrade mpcpack, or save the costs to a new file."
        )
    tests = document.get("tests")
    if not isinstance(tests, dict) or not all(map(_is_record, tests.values())):
        raise pytest.UsageError(f"{path} is damaged: each test needs {sorted(_FIELDS)}.")
    return tests


def save(path: Path, tests: Mapping[str, Record]) -> None:
    """Keeps what the file says of tests that did not run. One line a test keeps diffs short."""
    from mpcpack.packing.files import atomic_write

    merged = {**(load(path) if path.exists() else {}), **tests}
    lines = [f"    {json.dumps(test)}: {json.dumps(merged[test])}" for test in sorted(merged)]
    head = f'{{\n  "kind": "{_KIND}",\n  "version": {_VERSION},\n  "tests": {{\n'
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, overwrite=True) as file:
        file.write((head + ",\n".join(lines) + "\n  }\n}\n").encode())


def record_of(jobs: Sequence["Cost"], world_size: int) -> Record:
    rounds, size = sum(job.rounds for job in jobs), sum(job.bytes for job in jobs)
    return {"world_size": world_size, "rounds": rounds, "bytes": size}


def excess(record: Record, limits: Mapping[str, int], phrase: str) -> str:
    """Says what is above its limit; empty if nothing is."""
    return ", and ".join(
        f"{record[name]:,} {name} where {phrase} {limits[name]:,}"
        for name in ("rounds", "bytes")
        if name in limits and record[name] > limits[name]
    )

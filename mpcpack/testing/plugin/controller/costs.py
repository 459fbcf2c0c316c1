"""The file of recorded costs, and the limits that it and the marker put on a test."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from mpcpack.packing.files import atomic_write
from mpcpack.runtime.options import Options
from mpcpack.testing.budget import excess
from mpcpack.testing.plugin.flags import SETTINGS
from mpcpack.wire.cost import Cost

Record = dict[str, Any]
_KIND, _VERSION = "mpcpack test costs", 1
_FIELDS = {"world_size": int, "provider": str, "rounds": int, "bytes": int}
_RECORDED = pytest.StashKey[dict[str, Record]]()


def _is_record(record: Any) -> bool:
    return isinstance(record, dict) and all(type(record.get(k)) is t for k, t in _FIELDS.items())


def _key(test: str, record: Record) -> str:
    """Each engine has a line of its own. CrypTen's, which came first, goes unnamed."""
    return f"{test} on {record['engine']}" if "engine" in record else test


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
        raise pytest.UsageError(f"{path} is damaged: each test needs {', '.join(_FIELDS)}.")
    return tests


def save(path: Path, tests: Mapping[str, Record]) -> None:
    """Keeps what the file says of tests that did not run. One line a test keeps diffs short."""
    merged = load(path) if path.exists() else {}
    merged.update((_key(test, record), record) for test, record in tests.items())
    lines = [f"    {json.dumps(test)}: {json.dumps(merged[test])}" for test in sorted(merged)]
    head = f'{{\n  "kind": "{_KIND}",\n  "version": {_VERSION},\n  "tests": {{\n'
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, overwrite=True) as file:
        file.write((head + ",\n".join(lines) + "\n  }\n}\n").encode())


def recorded(config: pytest.Config) -> dict[str, Record]:
    if _RECORDED not in config.stash:
        path = config.stash[SETTINGS].cost_compare
        config.stash[_RECORDED] = load(path) if path else {}
    return config.stash[_RECORDED]


def _set_up(record: Record) -> str:
    engine, provider = record.get("engine", "crypten"), record["provider"]
    return f"{record['world_size']} parties, engine {engine.lower()}, provider {provider.upper()}"


def earlier(config: pytest.Config, test: str, record: Record) -> Record | None:
    """What --mpc-cost-compare has for this test: on its engine, or else on another."""
    records = recorded(config)
    keys = (_key(test, record), f"{test} on native", test)
    return next((records[key] for key in keys if key in records), None)


class Tab:
    """What the jobs of one test have cost."""

    def __init__(self, item: pytest.Function) -> None:
        self._config = item.config
        self._jobs: list[Cost] = []
        self._parties: Record = {}
        head, name, _ = item.nodeid.rpartition(item.name)  # xdist may have appended a group
        self.name = head + name or item.nodeid

    def add(self, cost: Cost, options: Options) -> None:
        self._jobs.append(cost)
        provider = options.crypten_config()["mpc"]["provider"]
        self._parties = {"world_size": options.world_size, "provider": provider}
        if options.engine != "crypten":
            self._parties["engine"] = options.engine

    def clear(self) -> None:
        self._jobs.clear()

    def record(self) -> Record | None:
        rounds, size = sum(job.rounds for job in self._jobs), sum(job.bytes for job in self._jobs)
        return {**self._parties, "rounds": rounds, "bytes": size} if self._jobs else None

    def complaint(self, limits: Mapping[str, int]) -> str | None:
        if (record := self.record()) is None:
            return None
        costliest = max(self._jobs, key=lambda job: (job.bytes, job.rounds))
        if over := excess(record, limits, "the marker allows"):
            return f"over budget: {over}\n\n{costliest}"
        if (before := earlier(self._config, self.name, record)) is None:
            return None
        path = self._config.stash[SETTINGS].cost_compare
        if _set_up(before) != _set_up(record):
            return (
                f"the cost cannot be compared: it was recorded with {_set_up(before)}, and the "
                f"test ran with {_set_up(record)}\n"
                f"To record it anew, run with --mpc-cost-save={path}"
            )
        if over := excess(record, before, "it took"):
            advice = f"To accept that, run with --mpc-cost-save={path}"
            return f"the cost grew: {over}\n{advice}\n\n{costliest}"
        return None

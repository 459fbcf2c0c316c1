"""Extends a running coverage measurement to the ranks.

Each rank writes a data file beside the session's, and pytest-cov combines them at the end.
"""

import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

_COPIED = ("branch", "source", "source_pkgs", "include", "omit")
# Each would be about the part of the run that one rank saw.
_QUIET = ["no-data-collected", "module-not-imported", "module-not-measured"]

_in_this_rank: dict[str, Any] = {}


def coverage_settings(folder: Path) -> dict[str, Any] | None:
    """In the test process: what a rank needs to measure alike. Paths start at `folder`."""
    module = sys.modules.get("coverage")
    if module is None or (current := module.Coverage.current()) is None:
        return None
    return {
        **{name: value for name in _COPIED if (value := current.get_option(f"run:{name}"))},
        "data_file": str(folder / current.get_option("run:data_file")),
        "config_file": current.config.config_file or False,
    }


@contextmanager
def measuring_coverage(settings: dict[str, Any], folder: Path) -> Iterator[None]:
    from coverage import Coverage

    with chdir(folder):
        if (key := repr(settings)) not in _in_this_rank:
            _in_this_rank[key] = Coverage(data_suffix=True, **settings)
            _in_this_rank[key].set_option("run:disable_warnings", _QUIET)
        (measurement := _in_this_rank[key]).start()
    try:
        yield
    finally:
        measurement.stop()
        measurement.save()

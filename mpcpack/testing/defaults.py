"""What the pytest plugin, the unittest base class and the assertions agree on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpcpack.runtime.options import Options

TIMEOUT = 300  # seconds; without a limit, one test that hangs would end the whole run
_INHERITED = ("world_size", "engine", "provider", "config", "transport", "check_overflow")

_of_the_test: dict[str, Any] = {}


@contextmanager
def running_with(options: Mapping[str, Any]) -> Iterator[None]:
    """Inside the block, the assertions take these options unless they are given others."""
    global _of_the_test
    before, _of_the_test = _of_the_test, {n: options[n] for n in _INHERITED if n in options}
    try:
        yield
    finally:
        _of_the_test = before


def inherited(options: "Options") -> dict[str, Any]:
    """For `running_with` in a rank, whose config already holds the job's other settings."""
    given = {name: getattr(options, name) for name in ("world_size", "transport", "check_overflow")}
    return given | {"provider": options.crypten_config()["mpc"]["provider"]}


def laid_over(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` wins, whether it names an engine or provider as an option or in its config."""
    from mpcpack.runtime.config import flat_overrides

    named = flat_overrides(given.get("config") or {})
    kept = {name: value for name, value in base.items() if f"mpc.{name}" not in named}
    return {**kept, **given}


def with_test_options(given: Mapping[str, Any]) -> dict[str, Any]:
    from mpcpack.runtime.config import flat_overrides

    given = {name: value for name, value in given.items() if value is not None}
    config = flat_overrides(_of_the_test.get("config") or {})
    for name in given:
        config.pop(f"mpc.{name}", None)
    config.update(flat_overrides(given.get("config") or {}))
    return laid_over(_of_the_test, given) | {"config": config}


def body_of(test: Callable[..., Any]) -> Callable[..., Any]:
    """What runs in the ranks: of a Hypothesis test, the function that takes one example."""
    return vars(test)["hypothesis"].inner_test if is_property_test(test) else test


def is_property_test(test: object) -> bool:
    return getattr(test, "is_hypothesis_test", False) is True

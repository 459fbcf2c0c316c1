"""What the pytest plugin, the unittest base class and the assertions agree on."""

import hashlib
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from mpcpack._scopes import holding

if TYPE_CHECKING:
    from mpcpack.runtime.options import Options

TIMEOUT = 300  # seconds; without a limit, one test that hangs would end the whole run
_INHERITED = ("world_size", "engine", "provider", "config", "transport", "check_overflow")

_of_the_test: dict[str, Any] = {}


def running_with(options: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Inside the block, the assertions take these options unless they are given others."""
    given = {name: options[name] for name in _INHERITED if name in options}
    return holding(sys.modules[__name__], _of_the_test=given)


def inherited(options: "Options") -> dict[str, Any]:
    """For `running_with` in a rank, whose config already holds the job's other settings."""
    given = {name: getattr(options, name) for name in ("world_size", "transport", "check_overflow")}
    return given | {"provider": options.crypten_config()["mpc"]["provider"]}


def laid_over(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` wins, whether it names an engine or provider as an option or in its config."""
    from mpcpack.runtime.options import flat_overrides

    below, above, config = (flat_overrides(each.get("config") or {}) for each in (base, given, {}))
    config.update({key: below[key] for key in below if key.removeprefix("mpc.") not in given})
    config.update(above)
    kept = {name: value for name, value in base.items() if f"mpc.{name}" not in above}
    return {**kept, **given, "config": config}


def with_test_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return laid_over(_of_the_test, {name: one for name, one in given.items() if one is not None})


def derived_seed(seed: int, *names: object) -> int:
    return int.from_bytes(hashlib.shake_128(repr((seed, *names)).encode()).digest(8), "little")


def body_of(test: Callable[..., Any]) -> Callable[..., Any]:
    """What runs in the ranks: of a Hypothesis test, the function that takes one example."""
    return vars(test)["hypothesis"].inner_test if is_property_test(test) else test


def is_property_test(test: object) -> bool:
    return getattr(test, "is_hypothesis_test", False) is True

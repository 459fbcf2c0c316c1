"""Secret arithmetic in this process, without parties."""

from typing import Any

from mpcpack.numerics.comparison.program import prepare
from mpcpack.numerics.settings import active_settings
from mpcpack.numerics.simulation.simulator import simulating
from mpcpack.runtime.options import parse_options
from mpcpack.runtime.ranges.watcher import InSimulation, Watcher


def simulate(
    fn: Any,
    *inputs: Any,
    world_size: int = 2,
    config: Any = None,
    seed: int = 0,
    engine: str | None = None,
    check_overflow: bool = True,
) -> Any:
    """Runs a function or model in fixed point, with the engine's functions and no parties.

    Tensors among `inputs` reach `fn` as secrets, and its result comes back decrypted. `seed`
    decides the rounding. `config` and `engine` override the active settings. A result that does
    not fit raises RangeError, unless `check_overflow` is False.
    """
    __tracebackhide__ = True
    parse_options(world_size, {"seed": seed, "engine": engine, "check_overflow": check_overflow})
    program, watcher = prepare(fn, inputs), InSimulation() if check_overflow else Watcher()
    with simulating(active_settings(config, engine), world_size, seed or 0), watcher.watching():
        return program.run().output

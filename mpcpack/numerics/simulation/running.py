"""CrypTen's arithmetic in this process, without parties."""

from typing import Any

from mpcpack.numerics.comparison.program import prepare
from mpcpack.numerics.settings import active_settings
from mpcpack.runtime.options import parse_options


def simulate(
    fn: Any,
    *inputs: Any,
    world_size: int = 2,
    config: Any = None,
    seed: int = 0,
    engine: str | None = None,
) -> Any:
    """Runs a function or model with CrypTen's fixed point and approximations, and no parties.

    Tensors among `inputs` reach `fn` as CrypTen tensors, and its result comes back decrypted.
    `world_size` and `seed` decide the truncation noise; `config` overrides the active settings.
    `engine` is by default that of the job in which this is called, or else "crypten".
    """
    __tracebackhide__ = True
    parse_options(world_size, {"seed": seed, "engine": "crypten" if engine is None else engine})
    settings = active_settings(config, engine)
    return prepare(fn, inputs).run_simulated(settings, world_size, seed or 0).output

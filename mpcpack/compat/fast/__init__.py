"""The code behind the speed-ups that `mpcpack.compat.speedups` lists."""

import crypten  # noqa: F401  (so that patching never meets a half-imported module of this package)

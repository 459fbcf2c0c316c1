"""The code behind the speed-ups that `patches/speedups.py` lists."""

import crypten  # noqa: F401  (so that patching never meets a half-imported module of this package)

"""The code behind the repairs that `mpcpack.compat.repairs` lists."""

import crypten  # noqa: F401  (so that patching never meets a half-imported module of this package)

"""Torch's functions, methods and operators on a CrypTensor."""

import crypten  # noqa: F401  (so that patching never meets a half-imported module of this package)

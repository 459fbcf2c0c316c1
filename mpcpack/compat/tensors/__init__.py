"""Encoding, precision and the operations of CrypTen's tensors."""

import crypten  # noqa: F401  (so that patching never meets a half-imported module of this package)

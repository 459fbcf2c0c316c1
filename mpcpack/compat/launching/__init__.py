"""How CrypTen's parties start, and agree their keys."""

import crypten  # noqa: F401  (so that patching never meets a half-imported module of this package)

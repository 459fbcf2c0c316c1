"""What CrypTen loads from a file or from another party."""

import crypten  # noqa: F401  (so that patching never meets a half-imported module of this package)

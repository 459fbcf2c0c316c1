"""Reading and copying CrypTen's config."""

import crypten  # noqa: F401  (so that patching never meets a half-imported module of this package)

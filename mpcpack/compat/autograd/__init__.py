"""CrypTen's autograd, held to torch's answers."""

import crypten  # noqa: F401  (so that patching never meets a half-imported module of this package)

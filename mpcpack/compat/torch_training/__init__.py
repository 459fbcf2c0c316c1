"""Secrets as the parameters of torch's modules and optimizers, and the rows of its loaders."""

import crypten  # noqa: F401  (so that patching never meets a half-imported module of this package)

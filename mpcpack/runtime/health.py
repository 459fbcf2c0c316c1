"""What `mpcpack doctor` looks at."""

import platform
from importlib.metadata import PackageNotFoundError, version

from mpcpack import compat

_PACKAGES = ("mpcpack", "crypten", "torch", "numpy", "onnx", "pytest", "tenseal", "concrete-python")
FACTORS = (6.0, 7.0)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            found[name] = "not installed"
    return found


def examine_rank() -> tuple[list[tuple[str, str, str]], float]:
    """Runs in each of two parties: the patches in force there, and a product of their secrets."""
    import crypten
    import torch

    patches: list[tuple[str, str, str]]
    patches = [(patch.kind, patch.name, patch.reason) for patch in compat.active_patches()]
    patches += [("not applied", patch.name, str(why)) for patch, why in compat.skipped_patches()]
    own = torch.tensor(FACTORS[crypten.communicator.get().get_rank()])
    product = crypten.cryptensor(own, src=0) * crypten.cryptensor(own, src=1)
    return patches, product.get_plain_text().item()

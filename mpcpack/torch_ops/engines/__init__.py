"""The protocols behind every operation on a secret."""

from mpcpack.compat.stubs import Protocols
from mpcpack.torch_ops.engines.crypten import CrypTenEngine
from mpcpack.torch_ops.engines.interface import Engine, using

__all__ = ["Engine", "current", "using"]

_DEFAULT = CrypTenEngine()


def current() -> Engine:
    """The engine of the job or simulation that is running."""
    return Protocols.engine or _DEFAULT

"""Run, test and ship secure multi-party computation written with CrypTen.

The public names are in `__init__.pyi`. Each loads on first use, since most of them import torch.

PYTEST_DONT_REWRITE: importing CrypTen imports this package, perhaps before pytest starts.
"""

import lazy_loader

import _mpcpack_hook

__version__ = "0.2.0"
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("numerics", "testing", "utils", "weights")]

# mpcpack needs a repaired CrypTen even where the start-up hook is turned off.
_mpcpack_hook.install()

"""The ONNX operators that a converted model may use. Importing a module registers its own.

They only translate: to torch's functions, or straight to the primitives behind those in secret/.
A secret's own methods and operators are not used, since on CrypTen's engine they are CrypTen's.
"""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

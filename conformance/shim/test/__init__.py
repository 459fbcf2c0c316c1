"""CrypTen's `test` package, where it is installed, on mpcpack's base class.

The standard library has a package of the same name that hides CrypTen's. This one comes first on
the path, in the runner and in its ranks, and finds its modules in CrypTen's folder.
"""

from importlib import import_module
from importlib.metadata import distribution

from mpcpack.testing import MultiProcessTestCase

__path__ = [str(distribution("crypten").locate_file("test"))]

import_module("test.multiprocess_test_case").MultiProcessTestCase = MultiProcessTestCase
import_module("test.pytorch_backend")  # registers the plaintext tensor type that some tests use

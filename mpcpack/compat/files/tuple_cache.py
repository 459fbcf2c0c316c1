"""The provider's cache of Beaver triples and other correlated randomness."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from crypten.mpc.provider.provider import TupleProvider

from mpcpack.compat.files import unpickling

Method = Callable[..., Any]

_attribute = object.__getattribute__


def file_path(original: Method) -> Method:
    return lambda self, prefix=None: original(self, prefix and os.fspath(prefix))


def loader(cache: str, path_method: str, original: Method) -> Method:
    @wraps(original)
    def load(self: Any, filepath: Any = None) -> None:
        path = getattr(self, path_method)(filepath)
        if os.path.exists(path):
            setattr(self, cache, unpickling.load(path))
            os.remove(path)  # a tuple that is used twice gives away what it masked
        else:
            original(self, filepath)  # only logs that there is no file

    return load


def trace_once(self: Any) -> None:
    """Traces requests if none has been traced yet, and otherwise stops tracing."""
    self.trace(tracing=not self.request_cache)


def serve_requests(original: Method) -> Method:
    @wraps(original)
    def look_up(self: Any, name: str) -> Any:
        is_request = name in TupleProvider.TRACEABLE_FUNCTIONS
        if not (is_request and (_attribute(self, "tracing") or _attribute(self, "tuple_cache"))):
            return _attribute(self, name)

        def request(*args: Any, **options: Any) -> Any:
            # Requests become dictionary keys, and a convolution's stride may be a list.
            options = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
            in_stock = self.tuple_cache.get((name, args, frozenset(options.items())))
            serve = original if self.tracing or in_stock else _attribute
            return serve(self, name)(*args, **options)

        return request

    return look_up

"""The provider's cache of Beaver triples and other correlated randomness."""

import os
from typing import Any

from crypten.mpc.provider.provider import TupleProvider

from mpcpack.compat.files import unpickling
from mpcpack.compat.patching import Method, Patch

_attribute = object.__getattribute__
_cache = Patch("tuple-cache", "A saved cache did not load; trace_once and a used-up cache crashed.")


@_cache.around(TupleProvider, "_get_request_path", "_get_tuple_path")
def _file_path(original: Method, self: Any, prefix: Any = None) -> str:
    return original(self, prefix and os.fspath(prefix))


@_cache.around(TupleProvider, "_load_requests", "_load_tuples")
def _load(original: Method, self: Any, filepath: Any = None) -> None:
    kind = "request" if original.__name__ == "_load_requests" else "tuple"
    if os.path.exists(path := getattr(self, f"_get_{kind}_path")(filepath)):
        setattr(self, f"{kind}_cache", unpickling.load(path))
        os.remove(path)  # a tuple that is used twice gives away what it masked
    else:
        original(self, filepath)  # only logs that there is no file


@_cache.instead(TupleProvider, "trace_once")
def _trace_once(self: Any) -> None:
    """Traces requests if none has been traced yet, and otherwise stops tracing."""
    self.trace(tracing=not self.request_cache)


@_cache.around(TupleProvider, "__getattribute__")
def _serve_requests(original: Method, self: Any, name: str) -> Any:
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

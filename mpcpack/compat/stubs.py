"""The permanent stubs through which an operation reaches its observers, in ORDER.

A stub is installed once. What changes from job to job is only what it calls.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from operator import itemgetter
from typing import Any, TypeVar

from mpcpack.compat.patching import Method, Patch, replace

Result = TypeVar("Result")
Hook = tuple[Any, str, Method]

# Outermost first.
ORDER = ("plaintext", "leaks", "ranges", "overflow", "layers", "fingerprints", "simulation")


class _Stub:
    def __init__(self, original: Method) -> None:
        self.original = self.call = original
        self.hooks: list[tuple[int, Method]] = []

    def compose(self) -> None:
        self.call = self.original
        for _, hook in sorted(self.hooks, key=itemgetter(0), reverse=True):
            self.call = partial(hook, self.call)


_stubs: dict[tuple[Any, str], _Stub] = {}
_hooks = Patch("observer-stubs", "No check could see an operation.", "over the repairs")


def _defining(owner: Any, name: str) -> tuple[Any, str]:
    bases = getattr(owner, "__mro__", ())
    return next((base for base in bases if name.rstrip("=") in vars(base)), owner), name


def observable(owner: Any, *names: str) -> None:
    """Puts a stub, for good, in front of each of these functions, methods or properties.

    That of a property's setter has the name with a `=` after it.
    """

    def stubbed(point: tuple[Any, str], original: Any) -> Any:
        if isinstance(original, property):
            setter = original.fset and stubbed((point[0], f"{point[1]}="), original.fset)
            return property(stubbed(point, original.fget), setter, doc=original.__doc__)
        stub = _stubs[point] = _Stub(original)

        @wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return stub.call(*args, **kwargs)

        return observed

    for name in names:
        if (point := _defining(owner, name)) not in _stubs:
            replace(*point, partial(stubbed, point))


def observable_names(owner: Any) -> list[str]:
    return [name for stubbed, name in _stubs if stubbed is owner and name[-1] != "="]


@contextmanager
def observing(observer: str, hooks: Iterable[Hook]) -> Iterator[None]:
    """Inside the block, `owner.name(...)` becomes `hook(whatever comes next, ...)`."""
    rank, entries = ORDER.index(observer), []
    for owner, name, hook in hooks:
        if (stub := _stubs.get(_defining(owner, name))) is None:
            raise LookupError(f"{owner.__name__}.{name} has no stub; list it in {__name__}")
        entries.append((stub, (rank, hook)))
    for stub, entry in entries:
        stub.hooks.append(entry)
        stub.compose()
    try:
        yield
    finally:
        for stub, entry in entries:
            stub.hooks.remove(entry)
            stub.compose()


class Protocols:
    @staticmethod
    def run(name: str, protocol: Callable[..., Result], *operands: Any) -> Result:
        """The one way, past the observers, into a step on shares."""
        __tracebackhide__ = True
        return protocol(*operands)


@_hooks.runs
def _stub_cryptens_operations() -> None:
    import crypten
    from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor

    unwatched = ("__len__", "dim", "nelement", "numel", "size")
    for kind in (ArithmeticSharedTensor, BinarySharedTensor):
        methods = [
            name
            for name, member in vars(kind).items()
            if inspect.isfunction(member) or isinstance(member, staticmethod)
            if name not in unwatched and not name.startswith("_arithmetic_function")
        ]
        observable(kind, "share", *methods)
    tensor_methods = "__init__", "__repr__", "_eqz_2PC", "_ltz", "_to_ptype", "share"
    observable(crypten.mpc.MPCTensor, "from_shares", "get_plain_text", *tensor_methods)
    observable(crypten.nn.Module, "__call__", "__getattribute__", "encrypt", "update_parameters")
    observable(crypten.CrypTensor, "__new__")
    observable(crypten, "cat", "no_grad", "rand", "randn", "save", "stack")


observable(Protocols, "run")

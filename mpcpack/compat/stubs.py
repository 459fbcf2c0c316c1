"""The permanent stubs through which an operation reaches its observers and the job's engine.

    x * y ──> observers, in ORDER ──> repairs ──> the engine

Both kinds of stub are installed once. What changes from job to job is only what they call.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, TypeVar

from mpcpack.compat.patching import Method, Wrap, replace, seam
from mpcpack.compat.products import PRODUCTS

Result = TypeVar("Result")
Hook = tuple[Any, str, Wrap]

# Outermost first.
ORDER = (
    "plaintext",
    "leaks",
    "ranges",
    "overflow",
    "openings",
    "layers",
    "steps",
    "fingerprints",
    "simulation",
    "engine",
)

_TENSOR_METHODS = (
    *PRODUCTS,
    *"""__init__ __repr__ __torch_function__ _eqz_2PC _ltz _to_ptype __eq__ __ge__ __gt__ __le__
    __lt__ __ne__ _get_autograd_forward_function _get_forward_function_no_ctx abs add argmax argmin
    avg_pool2d cos cossin cumsum div dot eq erf exp ge ger get_plain_text gt hardtanh index_add
    inv_sqrt le log log_softmax lt max max_pool2d mean min ne norm polynomial pos_pow pow prod
    reciprocal relu scatter_add share sigmoid sign sin softmax sqrt square sub sum tanh trace var
    where""".split(),  # noqa: SIM905
)
_LOSSES = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits")


class _Stub:
    def __init__(self, original: Method) -> None:
        self.original = self.call = original
        self.wraps: list[tuple[int, Wrap]] = []  # innermost first
        self._calls = [original]  # with none of them, with the first, and so on

    def add(self, entry: tuple[int, Wrap]) -> None:
        place = sum(rank >= entry[0] for rank, _ in self.wraps)
        self.wraps.insert(place, entry)
        self._compose_from(place)

    def remove(self, entry: tuple[int, Wrap]) -> None:
        del self.wraps[(place := self.wraps.index(entry))]
        self._compose_from(place)

    def _compose_from(self, place: int) -> None:
        del self._calls[place + 1 :]
        for _, wrap in self.wraps[place:]:
            self._calls.append(wrap(self._calls[-1]))
        self.call = self._calls[-1]


_stubs: dict[tuple[Any, str], _Stub] = {}


def _defining(owner: Any, name: str) -> tuple[Any, str]:
    return next((base for base in getattr(owner, "__mro__", ()) if name in vars(base)), owner), name


def observable(owner: Any, *names: str) -> None:
    """Puts a stub, for good, in front of each of these functions, methods or properties."""

    def stubbed(point: tuple[Any, str], original: Any) -> Any:
        if isinstance(original, property):
            return original.getter(stubbed(point, original.fget))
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
    return [name for stubbed, name in _stubs if stubbed is owner]


@contextmanager
def observing(observer: str, hooks: Iterable[Hook]) -> Iterator[None]:
    """Inside the block, each `owner.name` goes through `wrap(whatever comes next)`."""
    rank, entries = ORDER.index(observer), []
    for owner, name, wrap in hooks:
        if (stub := _stubs.get(_defining(owner, name))) is None:
            raise LookupError(f"{owner.__name__}.{name} has no stub; list it in {__name__}")
        entries.append((stub, (rank, wrap)))
    for stub, entry in entries:
        stub.add(entry)
    try:
        yield
    finally:
        for stub, entry in entries:
            stub.remove(entry)


class Protocols:
    """Holds the engine to which CrypTen's primitives hand over, and their own code."""

    engine: Any = None
    cryptens: dict[str, Method] = {}  # noqa: RUF012

    @staticmethod
    def run(name: str, protocol: Callable[..., Result], *operands: Any) -> Result:
        """The way, past the observers, into a protocol that CrypTen has no method for."""
        return protocol(*operands)


def _hand_over(owner: Any, name: str, primitive: str) -> None:
    def wrap(original: Method) -> Method:
        Protocols.cryptens[primitive] = original

        @wraps(original)
        def primitive_stub(*args: Any, **kwargs: Any) -> Any:
            engine = Protocols.engine
            return (original if engine is None else getattr(engine, primitive))(*args, **kwargs)

        return primitive_stub

    replace(owner, name, wrap)


def _products_only(original: Method) -> Method:
    Protocols.cryptens["multiply"] = original

    @wraps(original)
    def apply(self: Any, y: Any, op: str, *args: Any, **kwargs: Any) -> Any:
        engine = Protocols.engine
        if engine is None or op not in PRODUCTS:
            return original(self, y, op, *args, **kwargs)
        return engine.multiply(self, y, op, *args, **kwargs)

    return apply


@seam("under the repairs")
def keyed_masks() -> None:
    """Masks came from a Mersenne Twister, whose 32-bit seed a peer can search."""
    import crypten
    from crypten.common import rng
    from crypten.mpc.primitives import arithmetic, binary
    from crypten.mpc.provider import tfp_provider, ttp_provider

    from mpcpack.compat.launching import masks

    for module in (rng, arithmetic, tfp_provider, ttp_provider):
        replace(module, "generate_random_ring_element", masks.random_ring_element)
    for module in (rng, binary, tfp_provider, ttp_provider):
        replace(module, "generate_kbit_random_tensor", masks.random_bits)
    for kind, xor in (arithmetic.ArithmeticSharedTensor, False), (binary.BinarySharedTensor, True):
        replace(kind, "PRZS", partial(masks.zero_sharing, kind, binary=xor))
    replace(crypten, "_setup_prng", masks.keys_from_the_system)
    replace(crypten, "manual_seed", masks.keys_from_seeds)
    client = ttp_provider.TTPClient._TTPClient__TTPClient
    replace(client, "_setup_generators", lambda _: masks.receive_dealer_key)
    replace(ttp_provider.TTPServer, "_setup_generators", lambda _: masks.send_dealer_keys)


@seam("under the repairs")
def engine_stubs() -> None:
    """CrypTen's tensors call its own protocols by name, so no other could take their place."""
    from crypten.mpc import MPCTensor
    from crypten.mpc.primitives import ArithmeticSharedTensor, beaver, converters

    replace(ArithmeticSharedTensor, "_arithmetic_function", _products_only)
    _hand_over(ArithmeticSharedTensor, "PRZS", "zero_sharing")
    _hand_over(beaver, "__beaver_protocol", "ring_product")
    _hand_over(ArithmeticSharedTensor, "square_", "square_")
    _hand_over(ArithmeticSharedTensor, "div_", "divide_")
    _hand_over(MPCTensor, "_ltz", "is_negative")
    _hand_over(MPCTensor, "_eqz_2PC", "is_zero")
    _hand_over(converters, "_A2B", "to_binary")
    _hand_over(converters, "_B2A", "to_arithmetic")


@seam("over the repairs")
def observer_stubs() -> None:
    """Step checks, range checks and leak tests need to see operations, and CrypTen has no hooks."""
    import crypten
    from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor

    from mpcpack.compat.autograd import losses

    unwatched = ("__len__", "dim", "nelement", "numel", "size")
    for kind in (ArithmeticSharedTensor, BinarySharedTensor):
        methods = [
            name
            for name, member in vars(kind).items()
            if inspect.isfunction(member) or isinstance(member, staticmethod)
            if name not in unwatched and not name.startswith("_arithmetic_function")
        ]
        observable(kind, "share", *methods)
    observable(crypten.mpc.MPCTensor, *_TENSOR_METHODS)
    observable(crypten.nn.Module, "__call__", "__getattribute__", "encrypt", "update_parameters")
    observable(crypten.CrypTensor, "__new__")
    observable(crypten, "cat", "no_grad", "rand", "randn", "stack")
    observable(losses, "of_each")
    observable(crypten.nn.MSELoss, "forward")
    observable(crypten.nn.BatchNorm1d, "encrypt")
    for name in _LOSSES:
        observable(crypten.gradients.get_grad_fn(name), "forward")


observable(Protocols, "run")

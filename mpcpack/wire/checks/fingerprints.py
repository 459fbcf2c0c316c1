"""Gives each shared tensor a fingerprint of its public history, so that ranks can compare them.

The fingerprint has two numbers. `secrets` follows which sharings went in and through which
operations; `operands` follows the public values applied on the way. Neither ever reads a share or
a value that is being encrypted. Both add up as the tensors do, so `a + b` and `b + a` agree.

A tensor and its views share a sum of the writes to any of them, which counts in each one's print.

Only the outermost call counts. What CrypTen does inside it is the same on every rank.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

from crypten.communicator import DistributedCommunicator
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor

from mpcpack._scopes import holding
from mpcpack.compat.patching import Method
from mpcpack.compat.stubs import Hook, Protocols, observable_names, observing
from mpcpack.wire.checks import digests
from mpcpack.wire.checks.digests import MASK, mix
from mpcpack.wire.checks.status import Operand
from mpcpack.wire.sites import user_site

Print = tuple[int, int]
Described = tuple[int, int, int]  # a print, and the precision
Derive = Callable[[str, Sequence[Any], dict[str, Any]], Described]

_PRIMITIVES = (ArithmeticSharedTensor, BinarySharedTensor)
_UNKNOWN: Print = (0, 0)  # shares that the program put together itself


_UNTRACKED = frozenset("__bool__ __nonzero__ __repr__ from_shares new share".split())
_SAME_SECRET = frozenset(
    "clone cpu cuda flatten reinterpret reshape shallow_copy squeeze to unsqueeze view".split()
)
_OPENING = frozenset("get_plain_text reveal reveal_batch".split())
_SIGNS = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1), "neg": (-1, 0)}
_TAKES_OPERANDS = frozenset(
    """add and conv1d conv2d conv_transpose1d conv_transpose2d div dot eq ge ger gt le lt matmul mul
    ne or rsub sub truediv where xor concat divide equal less lift""".split()
)
# These encrypt a plain last argument as rank 0's secret, so its value must stay out.
_ENCRYPTS_PLAINTEXT = frozenset("scatter setitem".split())
_DIM_FIRST = frozenset(
    """cumsum flip gather index_add index_select mean narrow prod scatter scatter_add sum unbind
    unfold var""".split()
)
_ALIASES = {"radd": "add", "rmul": "mul", "rxor": "xor", "rand": "and", "ror": "or"}


class _State:
    def __init__(self, start: int = 0) -> None:
        self.communicator = DistributedCommunicator.instance
        self.subject: Described | None = None  # set during an outermost call
        self.opens = False  # whether that call's messages have no mask
        self.zero_sharings = start  # elements drawn, which all ranks must draw alike
        self.new_secrets = start
        self.operand_count = 0
        self.operands: deque[tuple[Any, ...]] = deque(maxlen=4096)


_state = _State()


def begin_job(number: int) -> None:
    """Each job counts from a start of its own, since a secret may be kept for a later one."""
    global _state
    _state = _State(number << 40)


def subject() -> Described | None:
    """The secrets, operands and precision behind the message that is being sent."""
    return _state.subject


def is_masked() -> bool:
    """Whether that message belongs to a protocol, and so shows nothing whatever went in."""
    return _state.subject is not None and not _state.opens


def print_of(secret: MPCTensor) -> Print:
    return _print_of(_primitive(secret))


def mark_as_new(tensor: Any) -> None:
    """Tells apart a secret that every rank makes at the same point, without a sharing."""
    _state.new_secrets += 1
    _mark(tensor, (mix(_state.new_secrets, -2), 0))


def as_if_opening(tensors: list[Any]) -> AbstractContextManager[None]:
    """The steps inside the block make the ranks compare the fingerprints of these tensors."""
    return holding(_state, subject=_general("open", (tensors,), {}), opens=True)


def recent_operands() -> tuple[Operand, ...]:
    return tuple(map(Operand._make, _state.operands.copy()))


def _primitive(value: Any) -> Any:
    if issubclass(kind := type(value), MPCTensor):
        return object.__getattribute__(value, "_tensor")
    return value if issubclass(kind, _PRIMITIVES) else None


def _print_of(primitive: Any) -> Print:
    fields = primitive.__dict__
    lineage: Print = fields.get("_lineage", _UNKNOWN)
    return _sum(lineage, fields["_writes"]) if "_writes" in fields else lineage


def _sum(first: Any, second: Any, sign: int = 1) -> Print:
    return (first[0] + sign * second[0]) & MASK, (first[1] + sign * second[1]) & MASK


def _set_print(primitive: Any, lineage: Print) -> None:
    if (writes := primitive.__dict__.get("_writes")) is None:
        primitive._lineage = lineage
    else:
        writes[:] = _sum(lineage, primitive._lineage, -1)


def _link_if_view(primitive: Any, source: Any) -> None:
    base = getattr(primitive._tensor, "_base", None)
    if base is None or primitive is source or not isinstance(source, _PRIMITIVES):
        return
    if base is source._tensor or base is getattr(source._tensor, "_base", None):
        source.__dict__.setdefault("_lineage", _UNKNOWN)
        primitive._writes = source.__dict__.setdefault("_writes", [0, 0])
        primitive._lineage = _sum(primitive._lineage, primitive._writes, -1)


def _precision_of(primitive: Any) -> int:
    return getattr(primitive.__dict__.get("encoder"), "_precision_bits", 0)


def _operand(op: str, value: Any) -> int:
    applied, state = digests.operand_digest(op, value), _state
    state.operand_count += 1
    state.operands.append((state.operand_count, op, applied, user_site()))
    return applied


def _linear(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Described:
    own_sign, other_sign = _SIGNS[op]
    secrets, operands = _print_of(args[0])
    secrets, operands = own_sign * secrets, own_sign * operands
    shape = args[0]._tensor.size()
    for other in (*args[1:], *kwargs.values()):
        if (primitive := _primitive(other)) is not None:
            other_secrets, other_operands = _print_of(primitive)
            other_shape = primitive._tensor.size()
        else:
            other_secrets, other_operands = 0, _operand(op, other)
            other_shape = getattr(other, "shape", ())
        own, theirs = (
            (1, 1) if other_shape == shape else digests.broadcast_factors(shape, other_shape)
        )
        secrets = own * secrets + theirs * other_sign * other_secrets
        operands = own * operands + theirs * other_sign * other_operands
    return secrets & MASK, operands & MASK, _precision_of(args[0])


def _general(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Described:
    secrets, operands, precision = digests.text_digest(op), 0, 0
    values = [*args, *(kwargs[name] for name in sorted(kwargs))] if kwargs else list(args)
    if values and isinstance(values[0], list | tuple):
        values[:1] = values[0]
    shared = [primitive for primitive in map(_primitive, values) if primitive is not None]
    for primitive in sorted(shared, key=_print_of) if op == "xor" else shared:
        other_secrets, other_operands = _print_of(primitive)
        other_secrets += hash(primitive._tensor.size())  # a reshape keeps the fingerprint
        secrets, operands = mix(secrets, other_secrets), mix(operands, other_operands)
        precision = max(precision, _precision_of(primitive))
    if len(shared) == len(values):
        return secrets, operands, precision
    for place, value in enumerate(values):
        if _primitive(value) is not None:
            continue
        if op in _TAKES_OPERANDS:
            operands = mix(operands, _operand(op, value))
        elif not _may_be_secret(op, value, is_last=place == len(values) - 1):
            secrets = mix(secrets, digests.digest(value))
    return secrets, operands, precision


def _may_be_secret(op: str, value: Any, *, is_last: bool) -> bool:
    if op in ("cat", "stack"):
        return not isinstance(value, int)
    return is_last and op in _ENCRYPTS_PLAINTEXT


def _indexing(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Described:
    tensor, index, *rest = args
    return _general(op, (tensor, digests.plain_index(index, tensor._tensor.size()), *rest), kwargs)


def _along_dims(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Described:
    count, end = args[0]._tensor.dim(), 2 if op in _DIM_FIRST else len(args)
    if "dim" in kwargs:
        kwargs = {**kwargs, "dim": digests.plain_dims(kwargs["dim"], count)}
    return _general(op, (args[0], *digests.plain_dims(args[1:end], count), *args[end:]), kwargs)


def _mark(result: Any, lineage: Print, source: Any = None) -> None:
    if isinstance(result, tuple | list):
        for place, part in enumerate(result):
            _mark(part, (mix(lineage[0], place), lineage[1]), source)
    elif (primitive := _primitive(result)) is not None:
        _set_print(primitive, lineage)
        _link_if_view(primitive, source)


def _observed(
    described: Described, call: Callable[[], Any], source: Any, *, opens: bool = False
) -> Any:
    """Makes the call the subject of its messages, and gives its result the fingerprint."""
    __tracebackhide__ = True
    state, (secrets, operands, precision) = _state, described
    # Masks come from the zero sharings, so a protocol needs those in step. Opening does not.
    drift = 0 if opens else state.zero_sharings
    state.subject, state.opens = ((secrets + drift) & MASK, operands, precision), opens
    try:
        result = call()
    finally:
        state.subject, state.opens = None, False
    _mark(result, (secrets, operands), source)
    return result


def _operation(op: str, derive: Derive, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    if _state.subject is not None:
        return method(*args, **kwargs)
    described, call = derive(op, args, kwargs), partial(method, *args, **kwargs)
    result = _observed(described, call, args[0] if args else None, opens=op in _OPENING)
    if op == "setitem":
        _mark(args[0], described[:2])
    return result


def _opened(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Described:
    if args and isinstance(args[0], _PRIMITIVES):
        return (*_print_of(args[0]), _precision_of(args[0]))
    return _general("open", args[:1], {})


def _copying(method: Method, self: Any, other: Any) -> Any:
    _, factor = digests.broadcast_factors(self._tensor.size(), other._tensor.size())
    secrets, operands = _print_of(other)
    _set_print(self, (factor * secrets & MASK, factor * operands & MASK))
    return method(self, other)


def _sharing(method: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    method(self, *args, **kwargs)
    if _state.subject is None and "_tensor" in self.__dict__:
        place = 4 if isinstance(self, ArithmeticSharedTensor) else 3  # where `src` stands
        source = args[place] if len(args) > place else kwargs.get("src", 0)
        self._lineage = (mix(_state.zero_sharings + hash(self._tensor.size()), source), 0)


def _drawing_zeros(method: Method, *args: Any, **kwargs: Any) -> Any:
    result, state = method(*args, **kwargs), _state
    if DistributedCommunicator.instance is state.communicator:  # not in a simulation
        state.zero_sharings += result._tensor.numel()
    if state.subject is None:
        result._lineage = (mix(state.zero_sharings, -1), 0)
    return result


def _drawing_randomly(method: Method, *args: Any, **kwargs: Any) -> Any:
    result, state = method(*args, **kwargs), _state
    if state.subject is None and DistributedCommunicator.instance is state.communicator:
        mark_as_new(result)
    return result


_SPECIAL: dict[str, Method] = {
    "__init__": _sharing,
    "copy_": _copying,
    "PRZS": _drawing_zeros,
    "PRSS": _drawing_randomly,
    "rand": _drawing_randomly,
}


def _hook_for(owner: type, name: str) -> Method:
    op = name.strip("_")
    if name.startswith("__i") and op != "invert":
        op = op[1:]
    op = _ALIASES.get(op, op)
    return _SPECIAL.get(name) or partial(
        _operation, op, _rule_for(op, owner is ArithmeticSharedTensor)
    )


@cache
def _rule_for(op: str, is_arithmetic: bool = True) -> Derive:
    if op in _OPENING:
        return _opened
    if op in _SAME_SECRET:
        return lambda op, args, kwargs: (*_print_of(args[0]), 0)
    if op in ("getitem", "setitem"):
        return _indexing
    if op in _DIM_FIRST or op in ("permute", "transpose"):
        return _along_dims
    return _linear if op in _SIGNS and is_arithmetic else _general


def _step(run: Method, name: str, function: Method, *operands: Any) -> Any:
    """For the steps of `secret`, whose operands may be public on either side."""
    __tracebackhide__ = True
    if _state.subject is not None:
        return run(name, function, *operands)
    values = [value if (own := _primitive(value)) is None else own for value in operands]
    if name == "sub" and not isinstance(values[0], _PRIMITIVES):
        described = _linear("rsub", values[::-1], {})
    else:
        described = _rule_for(name)(name, values, {})
    return _observed(described, partial(run, name, function, *operands), values[0])


def tracking() -> AbstractContextManager[None]:
    hooks: list[Hook] = [(Protocols, "run", _step)]
    for owner in _PRIMITIVES:
        names = set(observable_names(owner)) - _UNTRACKED
        hooks += [(owner, name, _hook_for(owner, name)) for name in names]
    # These take a tensor's shares apart and share them anew, which would lose its history.
    for name in ("_ltz", "_eqz_2PC", "_to_ptype"):
        hooks.append((MPCTensor, name, partial(_operation, name, _general)))
    return observing("fingerprints", hooks)

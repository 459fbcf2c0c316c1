"""Runs CrypTen in one process, as rank 0 of a world in which all other shares are zero.

A share is then the value itself. CrypTen's own encoder, approximations, layers and autograd run
unchanged; only the protocols underneath give way to the integer arithmetic that they stand for.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import crypten
import numpy
import torch
from crypten.communicator import Communicator, DistributedCommunicator, InProcessCommunicator
from crypten.encoder import FixedPointEncoder
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor, beaver

from mpcpack import wire
from mpcpack.compat import intercept
from mpcpack.compat.products import PRODUCTS
from mpcpack.errors import MpcpackError
from mpcpack.numerics.settings import Settings, using_settings
from mpcpack.runtime import identity

# These choose how parties cooperate, never what they compute.
_WITHOUT_PARTIES = {"mpc.provider": "TFP", "mpc.protocol": "beaver", "mpc.active_security": False}


class _LoneCommunicator(Communicator):
    """Holds the only share that is not zero, so that every collective returns its input."""

    rank = 0

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self._name = "rank0"
        self.reset_communication_stats()

    def get_world_size(self) -> int:
        return self.world_size

    def get_rank(self) -> int:
        return self.rank

    def get_name(self) -> str:
        return self._name

    def set_name(self, name: str) -> None:
        self._name = name

    def barrier(self) -> None:
        pass

    def all_reduce(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        return [tensor.clone() for tensor in input] if isinstance(input, list) else input.clone()

    reduce = all_reduce

    def broadcast(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        return input

    def broadcast_obj(self, obj: Any, src: int, group: Any = None) -> Any:
        return self._refuse() if obj is None else obj

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise MpcpackError(
            "A simulation has no other parties to exchange messages with. Pass every party's data "
            "in as an input, or run this function with mpcpack.launch()."
        )

    send = recv = isend = irecv = send_obj = recv_obj = scatter = gather = all_gather = _refuse


def is_simulating() -> bool:
    return isinstance(crypten.communicator.get(), _LoneCommunicator)


def _holding(values: torch.Tensor, precision: int = 0) -> Any:
    return ArithmeticSharedTensor.from_shares(values, precision=precision)


def _bits_like(tensor: Any, bits: torch.Tensor) -> Any:
    result = tensor.shallow_copy()
    result._tensor = _holding(bits.long())
    result.ptype = crypten.mpc.arithmetic
    return result


def _zeros(size: Any, device: Any = None) -> Any:
    return _holding(torch.zeros(size, dtype=torch.long, device=device))


def _product(name: str) -> Callable[..., Any]:
    multiply = getattr(torch, name)
    return lambda x, y, **options: _holding(multiply(x.share, y.share, **options))


def _converting(to_ptype: Callable[..., Any]) -> Callable[..., Any]:
    def convert(tensor: Any, ptype: Any, **options: Any) -> Any:
        if ptype != crypten.mpc.binary or tensor.ptype == ptype:
            return to_ptype(tensor, ptype, **options)
        result = tensor.shallow_copy()
        result._tensor = BinarySharedTensor.from_shares(tensor.share.clone())
        result.encoder = FixedPointEncoder(tensor.encoder._precision_bits)
        result.ptype = ptype
        return result

    return convert


def _sharing(world_size: int) -> Callable[[Any], Any]:
    def wrap(share: Callable[..., None]) -> Callable[..., None]:
        def share_as_rank_0(self: Any, *args: Any, src: Any = 0, **kwargs: Any) -> None:
            share(self, *args, src=0 if src in range(world_size) else src, **kwargs)

        return share_as_rank_0

    return wrap


def whole_divisor(divisor: Any) -> Any:
    """The divisor as integers if CrypTen divides each share by it, and otherwise None."""
    if torch.is_tensor(divisor):
        fractional = divisor.is_floating_point() and bool(divisor.frac().ne(0).any())
        return None if fractional else divisor.long()
    return int(divisor) if isinstance(divisor, int | float) and divisor % 1 == 0 else None


def _floor_divide(values: torch.Tensor, divisor: Any) -> torch.Tensor:
    if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
        return values >> (divisor.bit_length() - 1)  # several times faster than a division
    return values.div(divisor, rounding_mode="floor")


def _remainder(values: torch.Tensor, divisor: Any) -> torch.Tensor:
    return values - _floor_divide(values, divisor) * divisor


def _dividing(world_size: int, seed: int) -> Callable[[Any], Any]:
    """Every party rounds its own share, which rounds the value at random and without bias."""
    noise = numpy.random.SFC64(seed)

    def draw(like: torch.Tensor) -> torch.Tensor:
        words = noise.random_raw(like.numel()).view(numpy.int64)
        return torch.from_numpy(words).view(like.shape).to(like.device)

    def wrap(divide: Callable[..., Any]) -> Callable[..., Any]:
        def divide_with_noise(tensor: Any, divisor: Any) -> Any:
            whole = whole_divisor(divisor)
            if whole is None or world_size == 1:
                return divide(tensor, divisor)
            values = tensor.share
            if world_size == 2:  # the shares have opposite signs: one rounds up, one down
                values.copy_(_floor_divide(values + _remainder(draw(values), whole), whole))
                return tensor
            remainders = [_remainder(draw(values), whole) for _ in range(world_size - 1)]
            rest = values - sum(remainders)
            values.copy_(_floor_divide(rest, whole))
            for remainder in [
                *remainders,
                _remainder(rest, whole),
            ]:  # a negative share is rounded up
                values += draw(values) & (remainder != 0)
            return tensor

        return divide_with_noise

    return wrap


def _explaining(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch_or_explain(*args: Any, **kwargs: Any) -> Any:
        try:
            return dispatch(*args, **kwargs)
        except NotImplementedError as error:
            raise NotImplementedError(
                f"{error} Call the tensor's own method instead. If a torch module made this call, "
                "use mpcpack.convert(module, dummy_input) in its place."
            ) from None

    return dispatch_or_explain


def _init(config_file: Any = None, *args: Any, **kwargs: Any) -> None:
    if config_file is not None:
        crypten.cfg.load_config(config_file)


def _describe(tensor: Any) -> str:
    return f"MPCTensor(simulated, {tensor.get_plain_text()})"


@contextmanager
def _own_generators(seed: int) -> Iterator[None]:
    before = dict(crypten.generators)
    # Equal "prev" and "next" streams make every sharing of zero cancel out on this one party.
    for name, offset in {"prev": 1, "next": 1, "local": 2, "global": 3}.items():
        generator = torch.Generator().manual_seed(seed + offset)
        crypten.generators[name] = {torch.device("cpu"): generator}
    try:
        yield
    finally:
        crypten.generators.update(before)


def instead(replacement: Any) -> Callable[[Any], Any]:
    return lambda original: replacement


@contextmanager
def simulating(settings: Settings, world_size: int, seed: int = 0) -> Iterator[None]:
    """Inside the block CrypTen needs no parties. Its state is put back afterwards."""
    alone = _LoneCommunicator(world_size)
    seed %= 2**62
    wrappers = [
        (ArithmeticSharedTensor, "__init__", _sharing(world_size)),
        (BinarySharedTensor, "__init__", _sharing(world_size)),
        (ArithmeticSharedTensor, "PRZS", instead(_zeros)),
        (ArithmeticSharedTensor, "div_", _dividing(world_size, seed)),
        (MPCTensor, "_ltz", instead(lambda x: _bits_like(x, x.share < 0))),
        (MPCTensor, "_eqz_2PC", instead(lambda x: _bits_like(x, x.share == 0))),
        (MPCTensor, "_to_ptype", _converting),
        (DistributedCommunicator, "instance", instead(alone)),
        (identity, "_party", instead(identity.Party(0, world_size))),
        (crypten, "init", instead(_init)),
        (MPCTensor, "__torch_function__", _explaining),
        (MPCTensor, "__repr__", instead(_describe)),
        (beaver, "square", instead(lambda x: _holding(x.share * x.share))),
        *((beaver, name, instead(_product(name))) for name in PRODUCTS),
    ]
    for communicator in (DistributedCommunicator, InProcessCommunicator):
        wrappers += [
            (communicator, "get", instead(lambda cls: alone)),
            (communicator, "is_initialized", instead(lambda cls: True)),
            (communicator, "shutdown", instead(lambda cls: None)),
        ]
    with ExitStack() as stack:
        stack.enter_context(wire.off_the_record())
        stack.enter_context(using_settings(settings | _WITHOUT_PARTIES))
        stack.enter_context(_own_generators(seed))
        stack.enter_context(crypten.enable_grad())
        for owner, name, wrap in wrappers:
            stack.enter_context(intercept(owner, name, wrap))
        yield

"""The network that a job pretends to run on, and the faults that it is made to suffer."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

FaultKind = Literal["kill", "stall", "drop", "corrupt"]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


@dataclass(frozen=True)
class Network:
    """The link between any two parties: one-way latency in seconds, bandwidth in bits a second."""

    latency: float = 0.0
    bandwidth: float = math.inf

    def __post_init__(self) -> None:
        if not (is_number(self.latency) and 0 <= self.latency < math.inf):
            raise ValueError(f"latency must be seconds, 0 or more, not {self.latency!r}")
        if not (is_number(self.bandwidth) and self.bandwidth > 0):
            raise ValueError(f"bandwidth must be bits a second, above 0, not {self.bandwidth!r}")

    def seconds(self, rounds: int, size: int) -> float:
        """The time that so many rounds take to carry `size` bytes over one link."""
        return rounds * self.latency + 8 * size / self.bandwidth


NETWORKS = {"lan": Network(0.00025, 1e9), "wan": Network(0.04, 100e6)}


def as_network(network: Any) -> Network:
    if isinstance(network, Network):
        return network
    if isinstance(network, str) and network in NETWORKS:
        return NETWORKS[network]
    if isinstance(network, Mapping) and set(network) <= {"latency", "bandwidth"}:
        return Network(**network)
    if isinstance(network, tuple | list) and len(network) == 2:
        return Network(*network)
    raise ValueError(
        'network must be "lan", "wan" or mpcpack.Network(latency=0.02, bandwidth=100e6), '
        f"not {network!r}"
    )


@dataclass(frozen=True)
class Fault:
    """What goes wrong on `rank` at its communication step `step`, counted from 1.

    "kill" ends the rank with SIGKILL. "stall" holds it for `seconds`, or for ever. "drop" loses
    and "corrupt" damages what the rank sends in that step, or in its next step that sends.
    A "corrupt" fault sends `change(tensor)` for each tensor, if that is given.
    """

    kind: FaultKind
    rank: int
    step: int = 1
    seconds: float | None = None
    change: Callable[[Any], Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.kind not in get_args(FaultKind):
            kinds = ", ".join(map(repr, get_args(FaultKind)))
            raise ValueError(f"a fault's kind must be one of {kinds}, not {self.kind!r}")
        if not is_count(self.rank):
            raise ValueError(f"a fault's rank must be an integer, 0 or more, not {self.rank!r}")
        if not (is_count(self.step) and self.step >= 1):
            raise ValueError(f"a fault's step is counted from 1, so it cannot be {self.step!r}")
        if self.change is not None and (self.kind != "corrupt" or not callable(self.change)):
            raise ValueError('change is a function for a "corrupt" fault: lambda share: share + 1')
        if self.seconds is None:
            return
        if self.kind != "stall" or not (is_number(self.seconds) and self.seconds >= 0):
            raise ValueError('seconds is the length of a "stall" fault, 0 or more')

    def __reduce__(self) -> Any:
        """Plain pickle carries a job's options, and knows no lambda."""
        change = self.change
        if change is not None:
            from mpcpack._by_value import Pickled

            if not isinstance(change, Pickled):
                change = Pickled(change, getattr(change, "__module__", None))
        return Fault, (self.kind, self.rank, self.step, self.seconds, change)

    def changed(self, tensor: Any) -> Any:
        """What is sent in place of a tensor, which the receivers' step must still fit."""
        assert self.change is not None
        result = self.change(tensor.clone())
        if getattr(result, "shape", None) != tensor.shape or result.dtype != tensor.dtype:
            found = getattr(result, "dtype", type(result).__name__)
            raise TypeError(
                f"A fault's change must return what it is given, a {tensor.dtype} tensor of shape "
                f"{list(tensor.shape)}, not {found} {list(getattr(result, 'shape', ()))}."
            )
        return result


class StepOptions(NamedTuple):
    """What a job asks of each step."""

    checks: bool = False
    network: Network | None = None
    faults: tuple[Fault, ...] = ()
    record: bool = False
    timeline: bool = False
    agreed_provider: str | None = None  # between hosts, and only there


def as_faults(faults: Any) -> tuple[Fault, ...]:
    listed = faults if isinstance(faults, tuple | list) else [faults]
    if not all(isinstance(fault, Fault | Mapping) for fault in listed):
        raise TypeError(
            f'faults must be like [mpcpack.Fault("kill", rank=1, step=3)], not {faults!r}'
        )
    return tuple(fault if isinstance(fault, Fault) else Fault(**fault) for fault in listed)

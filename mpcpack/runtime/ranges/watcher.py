"""The party's half: notes the steps on secrets, and the moments at which a result gets out."""

import itertools
import os
import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import crypten
import numpy as np
import torch
from crypten.mpc import MPCTensor
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor

from mpcpack import protocols
from mpcpack._scopes import holding
from mpcpack.compat import stubs
from mpcpack.compat.patching import Method
from mpcpack.compat.stubs import Hook
from mpcpack.errors import RangeError
from mpcpack.runtime.processes.channel import Channel
from mpcpack.runtime.ranges import rules
from mpcpack.runtime.ranges.findings import CallSite, Finding
from mpcpack.runtime.ranges.referee import Entry, Ruling, Sighting, Sightings, overflow_error
from mpcpack.runtime.ranges.rules import RULES, Array, Step
from mpcpack.runtime.shipping.calls import pack_reply
from mpcpack.secret.publics import as_public
from mpcpack.secret.values import is_secret, parts, precision
from mpcpack.wire.checks import fingerprints
from mpcpack.wire.sites import current_layer, is_library_file, user_site
from mpcpack.wire.steps import Steps

__tracebackhide__ = True
_FOLD_FROM = 1 << 13  # elements
_MOST_STEPS, _MOST_BYTES = 512, 1 << 24  # that a rank notes before it reports
_WEIGHTS = np.arange(1, 64, 2)  # odd, to lose no bit, and distinct, so that x and -x do not cancel


class Watcher:
    """Checks nothing. Of several that are watching, only the innermost is told of anything."""

    innermost: ClassVar["Watcher | None"] = None
    has_set_shares = False
    read_share: tuple[torch.Tensor, int] | None = None  # the last that the program took, and when

    @property
    def handles_shares(self) -> bool:
        """Whether the program has put raw shares in a secret, which may then be a mask."""
        if self.read_share is not None:
            self.has_set_shares |= self.read_share[0]._version != self.read_share[1]
        return self.has_set_shares

    def see(self, step: Step, operands: Sequence[torch.Tensor], result: MPCTensor) -> None:
        """`operands` are shares, and public tensors."""

    def opened(self, secret: Any, values: torch.Tensor | None) -> None:
        self.settle()

    def settle(self) -> None:
        """Raises RangeError if a step so far was at fault."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        hooks = () if Watcher.innermost else _HOOKS
        with holding(Watcher, innermost=self), stubs.observing("overflow", hooks):
            yield


@contextmanager
def watching_job(channel: Channel, steps: Steps, is_wanted: bool) -> Iterator[None]:
    reporter = None if steps.between_hosts else Reporter(channel, steps)
    watching = (reporter or BetweenHosts()).watching() if is_wanted else nullcontext()
    with holding(Reporter, of_job=reporter), watching:
        yield
    if reporter and is_wanted:
        reporter.finish()


def settle() -> None:
    """For whatever is about to store a secret."""
    if Watcher.innermost is not None:
        Watcher.innermost.settle()


class InSimulation(Watcher):
    """A share is the value there, so each step is judged on the spot."""

    def see(self, step: Step, operands: Sequence[torch.Tensor], result: MPCTensor) -> None:
        finding = rules.fault_in(
            step, numbers := rules.decoded(step, [x.numpy() for x in operands])
        )
        if finding and not (self.handles_shares and rules.is_masked(step, numbers)):
            raise overflow_error(finding)


class BetweenHosts(Watcher):
    """Sees only what the program itself opens."""

    def opened(self, secret: Any, values: torch.Tensor | None) -> None:
        if values is None or self.handles_shares or not (bits := secret.encoder._precision_bits):
            return
        if abs(rules.largest(values.detach().double().numpy())) >= (limit := 2.0 ** (62 - bits)):
            place = CallSite("opening", user_site(), current_layer())
            raise RangeError(
                f"A value opened at {place.where} is {limit:.2g} or more in size, so an earlier "
                "result may have overflowed the ring. To find that line, rehearse on one machine "
                "with made-up data of the same size, under mpcpack.launch() or `mpcpack run`."
            )


def _folded(share: Array) -> bytes:
    """Weighted sums of 32 elements each. They are small if all the elements are."""
    whole = len(flat := share.ravel("K")) // len(_WEIGHTS) * len(_WEIGHTS)
    sums = np.einsum("ij,j->i", flat[:whole].reshape(-1, len(_WEIGHTS)), _WEIGHTS)
    return sums.tobytes() + flat[whole:].tobytes()


def _whole(step: Step, operands: Sequence[Array]) -> Sighting:
    pairs = zip(operands, step.operand_bits, strict=True)
    arrays = [x.astype(np.float64) if bits is None else x for x, bits in pairs]
    return Sighting(step, [(x.tobytes(), x.shape) for x in arrays], [])


class Reporter(Watcher):
    """Sends shares to the launcher. Of a large step it sends folds, and the rest on demand."""

    of_job: ClassVar["Reporter | None"] = None

    def __init__(self, channel: Channel, steps: Steps) -> None:
        self._channel, self._steps, self._pid = channel, steps, os.getpid()
        self._noted: dict[Hashable, Sighting | bytes] = {}
        self._held: dict[Hashable, tuple[Step, list[Array]]] = {}
        self._bytes = self._round = self._count = 0
        self._is_stopped = False
        self.blocks = itertools.count()

    @classmethod
    def of_this_process(cls) -> "Reporter | None":
        """A process that the job forked must keep off the channel."""
        return cls.of_job if cls.of_job and cls.of_job._pid == os.getpid() else None

    def _key(self, *marks: Hashable) -> Hashable:
        """Counting from the last message lets one rank take a local step that the others do not."""
        self._count = self._count + 1 if self._round == self._steps.ledger.rounds else 0
        self._round = self._steps.ledger.rounds
        return self._round, self._count, marks

    def see(self, step: Step, operands: Sequence[torch.Tensor], result: MPCTensor) -> None:
        shapes = tuple(tuple(x.shape) for x in operands)
        key = self._key(step.name, fingerprints.print_of(result), shapes)
        rule, arrays = RULES[step.name], [x.numpy() for x in operands]
        may_wrap = rule.is_sum or rule.is_product or step.name == "div"
        if not may_wrap or sum(x.size for x in arrays) < _FOLD_FROM:
            self._noted[key] = _whole(step, arrays)
            self._bytes += sum(x.nbytes for x in arrays)
        else:
            # What has wrapped is large, unless it was round, and that takes a large operand.
            folds = [(_folded(parts(result)[0].numpy()), 2.0 ** (step.room - 12))]
            for place, bits in enumerate(step.operand_bits):
                if bits is not None and not protocols.current().is_kept(operands[place]):
                    arrays[place] = arrays[place].copy("K")
                    folds.append((_folded(arrays[place]), 2.0 ** (32 + step.bits / 2)))
                    self._bytes += arrays[place].nbytes
            self._noted[key], self._held[key] = Sighting(step, [], folds), (step, arrays)
        if len(self._noted) >= _MOST_STEPS or self._bytes >= _MOST_BYTES:
            self.settle()

    def enter(self, entry: Entry) -> None:
        shapes = (share.elements.shape for share in entry.shares())
        packed = b"".join(pack_reply(entry, []))
        self._noted[self._key(entry.method.__name__, user_site(), *shapes)] = packed
        self._bytes += len(packed)
        if len(self._noted) >= _MOST_STEPS or self._bytes >= _MOST_BYTES:
            self._ask()

    def findings(self, block: int, *, waits: bool) -> list[Finding]:
        """Unless it `waits` for all ranks to come to the block's end, they may not be all."""
        self._noted["end", block] = Sighting(None, [], [])
        while not (ruling := self._ask()).is_final and waits:
            pass
        return ruling.findings.get(block, [])

    def settle(self) -> None:
        if self._noted and os.getpid() == self._pid:
            self._ask()
        if self._is_stopped:
            raise RangeError("An earlier result is out of range. The launcher's error names it.")

    def finish(self) -> None:
        """At the job's end only a rank that holds operands back needs to wait."""
        self._steps.finished = True
        while self._held:
            self._ask()
        if self._noted:
            self._channel.send(Sightings(self._noted, self.handles_shares, asks=False))

    def _ask(self) -> Ruling:
        noted, self._noted, self._bytes, held = self._noted, {}, 0, self._held
        while True:
            self._channel.send(Sightings(noted, self.handles_shares, asks=True))
            ruling, _ = self._channel.receive()
            if not ruling.wanted:
                break
            noted = {key: _whole(*held.pop(key)) for key in ruling.wanted if key in held}
        self._is_stopped |= ruling.stop
        if ruling.is_final:
            held.clear()
        return ruling


def _room(name: str, numbers: Sequence[tuple[torch.Tensor, int | None]]) -> int:
    """The bits of the ring that the step's result may fill."""
    rule, shift = RULES[name], min(bits or 0 for _, bits in numbers)
    is_whole = (not (bits or x.is_floating_point()) for x, bits in numbers)
    if rule.is_sum or (rule.is_product and any(is_whole)):
        return 63  # nothing is truncated
    if rule.is_product and shift and protocols.current().is_narrow(name, shift):
        return 62 - shift
    return 47 if name == "unit_rms" and protocols.current().narrow_layers else 62


def _step(name: str, operands: Sequence[Any], bits: int) -> tuple[Step, list[torch.Tensor]]:
    count = RULES[name].operands
    numbers = [parts(x) if is_secret(x) else (as_public(x), None) for x in operands[:count]]
    scale = bits, _room(name, numbers), precision(), tuple(own for _, own in numbers)
    parameters = tuple(x.numpy() if torch.is_tensor(x) else x for x in operands[count:])
    return Step(name, user_site(), current_layer(), *scale, parameters), [x for x, _ in numbers]


def _on_step(run: Method, name: str, function: Method, *operands: Any) -> Any:
    result = run(name, function, *operands)
    if name in RULES and type(watcher := Watcher.innermost) not in (Watcher, BetweenHosts):
        made = (*result, operands[0])[0] if isinstance(result, tuple | list) else result
        bits = parts(made)[1] or max(parts(x)[1] for x in operands[:2] if is_secret(x))
        if bits or name == "require_within":  # a whole number wraps, as torch's int64 does
            step, numbers = _step(name, operands, bits)
            if all(x.is_cpu and x.numel() for x in numbers):
                watcher.see(step, numbers, made)  # type: ignore[union-attr]
    return result


def _on_opening(get_plain_text: Method, secret: Any, *args: Any, **kwargs: Any) -> Any:
    values = get_plain_text(secret, *args, **kwargs)  # first, to show that ranks are in step
    Watcher.innermost.opened(secret, values)  # type: ignore[union-attr]
    return values


def _then_settle(reveal: Method, *args: Any, **kwargs: Any) -> Any:
    elements = reveal(*args, **kwargs)
    settle()
    return elements


def _first_settle(save: Method, *args: Any, **kwargs: Any) -> Any:
    settle()
    return save(*args, **kwargs)


def _is_called_by_user() -> bool:
    """For a hook: whether the program itself called what it observes."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename != stubs.__file__:
        frame = frame.f_back
    return not is_library_file(frame.f_back.f_code.co_filename)


def _on_raw_shares(make: Method, *args: Any, **kwargs: Any) -> Any:
    Watcher.innermost.has_set_shares |= _is_called_by_user()  # type: ignore[union-attr]
    return make(*args, **kwargs)


def _on_reading(read: Method, secret: Any) -> torch.Tensor:
    share = read(secret)
    if (watcher := Watcher.innermost) and _is_called_by_user() and not watcher.handles_shares:
        watcher.read_share = None if share.is_inference() else (share, share._version)
    return share


_HOOKS: list[Hook] = [
    (stubs.Protocols, "run", _on_step),
    (MPCTensor, "get_plain_text", _on_opening),
    (ArithmeticSharedTensor, "reveal", _then_settle),
    (ArithmeticSharedTensor, "reveal_batch", _then_settle),
    (BinarySharedTensor, "reveal", _then_settle),
    (crypten, "save", _first_settle),
    (MPCTensor, "from_shares", _on_raw_shares),
    (MPCTensor, "share", _on_reading),
    (MPCTensor, "share=", _on_raw_shares),
    (ArithmeticSharedTensor, "from_shares", _on_raw_shares),
    (ArithmeticSharedTensor, "share=", _on_raw_shares),
]

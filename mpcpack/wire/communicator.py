"""CrypTen's communicator, with each call made as one step of direct messages."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from crypten.common import serial
from crypten.communicator import DistributedCommunicator
from crypten.communicator.communicator import _logging as crypten_statistics
from torch.distributed import ReduceOp

from mpcpack.compat import tensor_pickling
from mpcpack.compat.fast.config import setting
from mpcpack.compat.stubs import observable
from mpcpack.wire.steps import Steps, off_the_record
from mpcpack.wire.tensors import describe, describe_one, from_bytes, on_cpu, placed_like, to_bytes
from mpcpack.wire.transports.interface import Bytes

Batch = list[torch.Tensor]

_REUSE_BYTES = 1 << 20
_REDUCTIONS: dict[Any, tuple[str, Callable[..., torch.Tensor]]] = {
    ReduceOp.SUM: ("", torch.add),
    ReduceOp.BXOR: (" xor", torch.bitwise_xor),
    ReduceOp.BAND: (" and", torch.bitwise_and),
    ReduceOp.BOR: (" or", torch.bitwise_or),
    ReduceOp.PRODUCT: (" product", torch.mul),
    ReduceOp.MIN: (" min", torch.minimum),
    ReduceOp.MAX: (" max", torch.maximum),
}


class Request:
    """What isend and irecv return."""

    def __init__(self, finish: Callable[[], None] | None) -> None:
        self._finish = finish

    def wait(self, timeout: object = None) -> bool:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()
        return True

    def is_completed(self) -> bool:
        return self._finish is None


def _content(tensor: torch.Tensor) -> str:
    # CrypTen itself receives a scalar into a tensor of one element.
    return describe_one(tensor.dtype, tuple(size for size in tensor.shape if size != 1))


def _pickled(obj: object) -> tuple[torch.Tensor, torch.Tensor]:
    pickled = torch.frombuffer(bytearray(tensor_pickling.dumps(obj)), dtype=torch.int8)
    return torch.tensor(len(pickled), dtype=torch.int32), pickled


def _received_object(fill: Callable[[torch.Tensor], object]) -> Any:
    length = torch.zeros((), dtype=torch.int32)
    with off_the_record():
        fill(length)
    pickled = torch.empty(int(length), dtype=torch.int8)
    fill(pickled)
    return serial.restricted_loads(pickled.numpy().tobytes())


@lru_cache(maxsize=4096)
def _opening_label(xor: bool, *contents: tuple[np.dtype, tuple[int, ...]]) -> str:
    described = (describe_one(getattr(torch, dtype.name), shape) for dtype, shape in contents)
    return " ".join(["all_reduce xor" if xor else "all_reduce", *described])


class PartyCommunicator(DistributedCommunicator):
    def __init__(self, rank: int, world_size: int, has_dealer: bool, main_group: object) -> None:
        self.rank = rank
        self.world_size = world_size
        self.distributed_backend = "gloo"
        self.rendezvous = "env://"
        self.main_group = main_group
        self.ttp_initialized = has_dealer
        self.last_sender = -1

    def begin_job(self, steps: Steps) -> None:
        self._steps, self._others = steps, steps.others
        steps.mailbox.expected.clear()
        steps.mailbox.allowance.offered = 0
        self._name = f"rank{self.rank}"
        self._open_receives: defaultdict[int | None, deque[torch.Tensor]] = defaultdict(deque)
        self.reset_communication_stats()

    def _spent(self) -> dict[str, float]:
        ledger, seconds = self._steps.ledger, self._steps.seconds
        return {"rounds": ledger.rounds, "bytes": ledger.sent + ledger.received, "time": seconds}

    def reset_communication_stats(self) -> None:
        super().reset_communication_stats()
        self._spent_before = self._spent()

    def get_communication_stats(self) -> dict[str, float]:
        """CrypTen counts only with cfg.communicator.verbose, and only its own protocols' calls."""
        if setting("communicator", "verbose") and setting("mpc", "engine") == "crypten":
            return dict(super().get_communication_stats())
        return {name: count - self._spent_before[name] for name, count in self._spent().items()}

    def print_communication_stats(self) -> None:
        stats = self.get_communication_stats()
        DistributedCommunicator.print_communication_stats(
            SimpleNamespace(**{f"comm_{name}": count for name, count in stats.items()})
        )

    def get_rank(self) -> int:
        return self.rank

    def get_world_size(self) -> int:
        return self.world_size

    @crypten_statistics
    def all_reduce(self, input: Any, op: Any = ReduceOp.SUM, batched: bool = False) -> Any:
        return self._reduce("all_reduce", input, op, batched, None)

    def open_shares(self, shares: Sequence[np.ndarray], xor: bool) -> list[np.ndarray] | None:
        """The step of a batched `all_reduce` without torch's overhead; None if it needs tensors."""
        steps, others = self._steps, self._others
        if not others or steps.pending_faults or steps.transcript is not None:
            return None
        label = _opening_label(xor, *[(share.dtype, share.shape) for share in shares])
        parts = [share.ravel().view(np.uint8) for share in shares]
        size, totals = sum(map(len, parts)), list(shares)
        combine = np.bitwise_xor if xor else np.add
        for body in steps.collective(label, dict.fromkeys(others, parts), others, size):
            if len(body) != size:
                from_bytes(body, list(map(torch.from_numpy, shares)))  # raises
            start = 0
            for place, total in enumerate(totals):
                theirs = np.ndarray(total.shape, total.dtype, body, start)
                is_large, start = total.nbytes >= _REUSE_BYTES, start + total.nbytes
                totals[place] = combine(total, theirs, out=theirs if is_large else None, order="C")
        return totals

    @crypten_statistics
    def reduce(self, input: Any, dst: int, op: Any = ReduceOp.SUM, batched: bool = False) -> Any:
        return self._reduce(f"reduce dst={self._party(dst)}", input, op, batched, dst)

    @crypten_statistics
    def all_gather(self, tensor: Any) -> list[Any]:
        gathered = self._collect("all_gather", [on_cpu(tensor)], None)
        return [own.to(tensor.device, copy=True) for (own,) in gathered]

    @crypten_statistics
    def gather(self, tensor: Any, dst: int) -> list[Any]:
        gathered = self._collect(f"gather dst={self._party(dst)}", [on_cpu(tensor)], dst)
        return [own.to(tensor.device, copy=True) for (own,) in gathered] or [None]

    @crypten_statistics
    def broadcast(self, input: Any, src: int, group: Any = None, batched: bool = False) -> Any:
        self._broadcast(self._batch(input, batched), src)
        return input

    @crypten_statistics
    def scatter(self, scatter_list: Any, src: int, size: Any = None, device: Any = None) -> Any:
        label = f"scatter src={self._party(src)}"
        if src == self.rank:
            tensors = [on_cpu(tensor) for tensor in scatter_list]
            if len(tensors) != self.world_size or len({describe([one]) for one in tensors}) != 1:
                raise ValueError("scatter needs one tensor for each party, all of the same shape.")
            self._step(label, tensors[:1], {to: [to_bytes(tensors[to])] for to in self._others}, [])
            return scatter_list[src].data
        given = scatter_list[self.rank] if scatter_list else None
        if given is None and size is None:
            raise ValueError("scatter needs size= on the parties that pass no tensors.")
        result = torch.empty(
            given.size() if size is None else size,  # type: ignore[union-attr]
            dtype=torch.long if given is None else given.dtype,
            device=device or getattr(given, "device", None),
        )
        return result.copy_(self._step(label, [result], {}, [src])[0][0])

    @crypten_statistics
    def barrier(self) -> None:
        self._collect("barrier", [], None)

    @crypten_statistics
    def send(self, tensor: Any, dst: int) -> None:
        self._send("send", on_cpu(tensor), dst, wait=True)

    @crypten_statistics
    def isend(self, tensor: Any, dst: int) -> Request:
        self._send("isend", on_cpu(tensor), dst, wait=False)
        return Request(lambda: self._steps.mailbox.settle(dst))

    @crypten_statistics
    def recv(self, tensor: Any, src: int | None = None) -> Any:
        result = tensor.clone()
        self._receive_into(result.data, src).wait()
        return result

    @crypten_statistics
    def irecv(self, tensor: Any, src: int | None = None) -> Request:
        return self._receive_into(tensor.data, src)

    # An object goes as its length and then its bytes, as programs that send one by hand expect.
    # The bytes follow without a wait, so the two count as one step.

    @crypten_statistics
    def send_obj(self, obj: object, dst: int, group: Any = None) -> None:
        length, pickled = _pickled(obj)
        with off_the_record():
            self._send("send_obj", length, dst, wait=False)
        self._send("send_obj", pickled, dst, wait=True)

    @crypten_statistics
    def recv_obj(self, src: int, group: Any = None) -> Any:
        return _received_object(lambda tensor: self._receive_into(tensor, src).wait())

    @crypten_statistics
    def broadcast_obj(self, obj: Any, src: int, group: Any = None) -> Any:
        if src != self.rank:
            return _received_object(lambda tensor: self._broadcast([tensor], src))
        assert obj is not None, "src party must provide obj for broadcast"
        length, pickled = _pickled(obj)
        with off_the_record():
            self._broadcast([length], src)
        self._broadcast([pickled], src)
        return obj

    def _broadcast(self, targets: list[Any], src: int) -> None:
        label, tensors = f"broadcast src={self._party(src)}", list(map(on_cpu, targets))
        if src == self.rank:
            parts = list(map(to_bytes, tensors))
            self._step(label, tensors, dict.fromkeys(self._others, parts), [])
            return
        for target, tensor in zip(targets, self._step(label, tensors, {}, [src])[0], strict=True):
            target.data.copy_(tensor)

    def _reduce(self, label: str, input: Any, op: Any, batched: bool, dst: int | None) -> Any:
        name = label.partition(" ")[0]
        if op not in _REDUCTIONS:
            raise ValueError(f"{name} does not support {op}.")
        suffix, combine = _REDUCTIONS[op]
        originals = self._batch(input, batched)
        if not (gathered := self._collect(label + suffix, list(map(on_cpu, originals)), dst)):
            return None
        results = []
        for original, *shares in zip(originals, *gathered, strict=True):
            total = shares[0] if self._others else shares[0].clone()
            for share in shares[1:]:  # rank order rounds alike on every party
                # The first message's own memory saves a fresh buffer.
                spare = shares[self._others[0]] if total.nbytes >= _REUSE_BYTES else None
                total = combine(total, share, out=spare)
            self._steps.note("opened", name, None, total)
            results.append(placed_like(total, original))
        return results if batched else results[0]

    def _collect(self, label: str, tensors: Batch, dst: int | None) -> list[Batch]:
        """Every rank's tensors in rank order, on `dst` or else on all; nothing on the others."""
        receivers = [peer for peer in self._others if dst in (None, peer)]
        outgoing = dict.fromkeys(receivers, tuple(map(to_bytes, tensors)))
        if dst not in (None, self.rank):
            return self._step(label, tensors, outgoing, [])
        gathered = self._step(label, tensors, outgoing, self._others)
        gathered.insert(self.rank, tensors)
        return gathered

    def _step(
        self, label: str, likes: Batch, outgoing: Mapping[int, Sequence[Bytes]], sources: list[int]
    ) -> list[Batch]:
        """What each of `sources` sent, in a collective whose messages are all shaped as `likes`."""
        if not self._others:
            return []
        label, size = f"{label} {describe(likes)}".rstrip(), sum(like.nbytes for like in likes)
        bodies = self._steps.collective(label, outgoing, sources, size, likes)
        return [self._open(label, *pair, likes) for pair in zip(sources, bodies, strict=True)]

    def _open(self, label: str, source: int, body: Bytes, likes: Batch) -> Batch:
        tensors = from_bytes(body, likes)
        if self._steps.transcript is not None:
            for tensor in tensors:
                self._steps.note("received", label.partition(" ")[0], source, tensor)
        return tensors

    def _send(self, name: str, tensor: torch.Tensor, dst: int, *, wait: bool) -> None:
        label = f"{name} dst={self._peer(dst)} {describe([tensor])}"
        self._steps.send(label, _content(tensor), dst, tensor, wait=wait)

    def _receive_into(self, target: torch.Tensor, src: int | None) -> Request:
        self._steps.mailbox.expected.update(self._senders(src))
        self._steps.mailbox.allowance.offered += target.nbytes
        self._open_receives[src].append(target)
        return Request(lambda: self._finish_receives(src, target))

    def _finish_receives(self, src: int | None, last: torch.Tensor) -> None:
        """Messages fill receives in the order of the calls, whichever is waited for first."""
        waiting = self._open_receives[src]
        while any(target is last for target in waiting):
            target = waiting.popleft()
            label = f"recv src={'any' if src is None else src} {describe([target])}"
            peers = self._senders(src)
            self._steps.mailbox.expected -= Counter(peers)
            self.last_sender, body = self._steps.receive(
                label, _content(target), peers, target.nbytes
            )
            self._steps.mailbox.allowance.offered -= target.nbytes
            target.copy_(self._open(label, self.last_sender, body, [target])[0])

    def _senders(self, src: int | None) -> list[int]:
        return self._others if src is None else [self._peer(src)]

    @staticmethod
    def _batch(input: Any, batched: bool) -> list[Any]:
        assert not batched or isinstance(input, list), "batched input must be a list"
        return input if batched else [input]

    def _party(self, rank: Any) -> int:
        if rank not in range(self.world_size):
            raise ValueError(f"There is no rank {rank!r} among {self.world_size} parties.")
        return int(rank)

    def _peer(self, rank: Any) -> int:
        if rank == self.rank:
            raise ValueError(f"Rank {rank} cannot send a message to itself or receive one.")
        return self._party(rank)


# The calls through which a party is given something that is not a sum of shares.
RECEIVING = (
    *("recv", "irecv", "recv_obj", "broadcast", "broadcast_obj"),
    *("scatter", "gather", "all_gather"),
)
observable(PartyCommunicator, *RECEIVING)

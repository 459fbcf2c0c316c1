"""The dealer's process, and the requests of CrypTen's protocols, which its own methods answer."""

from typing import Any

import numpy as np
import torch
from crypten.mpc.provider.ttp_provider import TTPServer

from mpcpack.compat.keystreams import Keystream
from mpcpack.compat.launching.masks import dealt_stream
from mpcpack.packing import pack_values
from mpcpack.protocols.with_dealer import operations, supply  # noqa: F401  (the recipes)
from mpcpack.protocols.with_dealer.dealer import Dealer
from mpcpack.protocols.with_dealer.tuple_requests import MOST_REQUEST_BYTES, read_request
from mpcpack.wire.communicator import PartyCommunicator
from mpcpack.wire.mailbox import SERVICE, Mailbox
from mpcpack.wire.steps import Steps, refuse_between_hosts
from mpcpack.wire.tensors import on_cpu, to_bytes

_FAILED = b"!"  # in place of an answer's shape
_FAILURE_BYTES = 1000


class DealerClient:
    """Stands where CrypTen's TTPClient does."""

    def __init__(self, steps: Steps, key: bytes) -> None:
        self._steps = steps
        self.generator = dealt_stream(key)

    def get_generator(self, device: Any = None) -> Keystream:
        return self.generator

    def ttp_request(self, func_name: str, device: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        request = pack_values((func_name, str(device or "cpu"), args, kwargs))
        size = max(read_request(request).answer_bytes, _FAILURE_BYTES)
        self._steps.order_from_dealer(np.frombuffer(bytearray(request), np.uint8))
        shape, body = self._steps.collect_from_dealer(size)
        if shape == _FAILED:
            raise RuntimeError(body.tobytes().decode(errors="replace"))
        answer = body.view(np.int64).reshape(np.frombuffer(shape, dtype="<i8"))
        return torch.from_numpy(answer).to(device, copy=True)


class MissingDealer:
    """Stands there in a job that was started without a dealer."""

    def __init__(self, communicator: PartyCommunicator) -> None:
        self._communicator = communicator

    def get_generator(self, device: Any = None) -> None:
        self._communicator.barrier()  # if only some ranks switched provider, say that instead
        raise RuntimeError(
            'The provider became "TTP" in a job that has no dealer. Pass provider="TTP" '
            "(--provider TTP on the command line) when you start the job."
        )


def dismiss_dealer(mailbox: Mailbox, dealer: int) -> None:
    mailbox.send(dealer, SERVICE, [])
    mailbox.settle(dealer)


class _Dealer(TTPServer):
    device = "cpu"

    def __init__(self, keys: list[bytes]) -> None:
        # CrypTen's constructor is its serving loop, which hides its own errors.
        self.generators = self.generators_cuda = list(map(dealt_stream, keys))

    # With one party, CrypTen's sum of the other parties' shares is None.

    def _get_additive_PRSS(self, *args: Any, **kwargs: Any) -> Any:
        total = super()._get_additive_PRSS(*args, **kwargs)
        return 0 if total is None else total

    def _get_binary_PRSS(self, *args: Any, **kwargs: Any) -> Any:
        total = super()._get_binary_PRSS(*args, **kwargs)
        return 0 if total is None else total


def serve_requests(mailbox: Mailbox, keys: list[bytes]) -> None:
    """Answers rank 0 until it is dismissed. `keys` has the key in common with each party."""
    server, native = _Dealer(keys), Dealer(keys)
    while True:
        header, request = mailbox.receive(0, SERVICE, MOST_REQUEST_BYTES)
        if not len(request):
            return
        if header == SERVICE + supply.NATIVE:
            supply.answer(mailbox, native, request.tobytes())
            continue
        if header == SERVICE + supply.CODE:
            refuse_between_hosts("@mpcpack.dealt", "a dealer runs no code that it is sent")
            supply.run_code(mailbox, native, request.tobytes())
            continue
        function, args, kwargs, _ = read_request(request.tobytes())
        try:
            answer = on_cpu(getattr(server, function)(*args, **kwargs))
        except RuntimeError as error:  # shapes that do not fit: rank 0 raises it, at its line
            text = bytearray(str(error), "utf-8")[:_FAILURE_BYTES]
            mailbox.send(0, SERVICE + _FAILED, [np.frombuffer(text, np.uint8)])
            continue
        shape = np.array(answer.shape, dtype="<i8").tobytes()
        mailbox.send(0, SERVICE + shape, [to_bytes(answer)])
        mailbox.settle(0)

"""How the dealer's corrections reach rank 0: from its own process, or over the wire."""

import json
import math
import operator
import pickle
from collections.abc import Iterator, Sequence

import numpy as np

from mpcpack._by_value import Pickled
from mpcpack.protocols.with_dealer.dealer import Corrections, Dealer, Layout, OwnCall, Request
from mpcpack.wire.mailbox import SERVICE, Mailbox
from mpcpack.wire.steps import Steps, off_the_record

CODE = b"f"  # in the header of a request that is a function
# The dealer joins smaller corrections into messages of about this size.
_MESSAGE_BYTES = 1 << 19
_JSON = json.JSONEncoder(separators=(",", ":"), default=operator.index)  # takes NumPy's ints


def _as_array(text: str) -> np.ndarray:
    return np.frombuffer(bytearray(text, "ascii"), np.uint8)


class OwnDealer:
    """Under TFP. It deals each piece when it is needed, while that piece fits the cache."""

    def __init__(self, dealer: Dealer) -> None:
        self._dealer = dealer
        self._corrections: Corrections = iter(())

    def ask(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._finish()
            self._corrections = self._dealer.deal(request)

    def ask_to_run(self, call: OwnCall, module: str) -> Layout | str:
        self._finish()
        layout, self._corrections = self._dealer.run(call)
        return layout

    def _finish(self) -> None:
        for _ in self._corrections:  # a recipe that deals nothing has yet to draw its masks
            raise AssertionError("a protocol left part of its recipe unused")

    def take(self, shape: int | Sequence[int]) -> np.ndarray:
        return next(self._corrections).reshape(shape)


class RemoteDealer:
    """Under TTP. Asking does not wait, so the answer travels while the first round does."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._unread = np.empty(0, np.int64)

    def ask(self, requests: Sequence[Request]) -> None:
        self._order(_JSON.encode(requests))

    def _order(self, text: str) -> None:
        self._steps.order_from_dealer(_as_array(text))

    def ask_to_run(self, call: OwnCall, module: str) -> Layout | str:
        try:
            pickled = Pickled(call, module).data
        except Exception as error:  # the other parties must hear of it too
            return f"It could not be sent there: {error}"
        self._steps.order_from_dealer(np.frombuffer(bytearray(pickled), np.uint8), CODE)
        with off_the_record():
            return json.loads(self._steps.collect_from_dealer(_MESSAGE_BYTES)[1].tobytes())

    def take(self, shape: int | Sequence[int]) -> np.ndarray:
        count = shape if isinstance(shape, int) else math.prod(shape)
        if count and not len(self._unread):
            _, body = self._steps.collect_from_dealer(max(2 * _MESSAGE_BYTES, 8 * count))
            self._unread = body.view(np.int64)
        if len(self._unread) < count:
            raise RuntimeError("The dealer sent less than it was asked for.")
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken.reshape(shape)


Supply = OwnDealer | RemoteDealer


def _messages(corrections: Corrections) -> Iterator[list[np.ndarray]]:
    parts: list[np.ndarray] = []
    size = 0
    for correction in corrections:
        if correction.nbytes >= _MESSAGE_BYTES and size:
            yield parts
            parts, size = [], 0
        parts.append(correction.ravel().view(np.uint8))
        size += correction.nbytes
        if size >= _MESSAGE_BYTES:
            yield parts
            parts, size = [], 0
    if size:
        yield parts


def _send(mailbox: Mailbox, corrections: Corrections) -> None:
    for parts in _messages(corrections):
        mailbox.settle(0)  # only now, so that this message was made while the last one went
        mailbox.send(0, SERVICE, parts)
    mailbox.settle(0)


def answer(mailbox: Mailbox, dealer: Dealer, body: bytes) -> None:
    """The dealer's process answers one message from rank 0."""
    _send(mailbox, dealer.answer(body))


def run_code(mailbox: Mailbox, dealer: Dealer, body: bytes) -> None:
    """Only for a rank 0 of the dealer's own launcher, which runs the user's code anyway."""
    layout, corrections = dealer.run(lambda dealer: pickle.loads(body)(dealer))
    mailbox.send(0, SERVICE, [_as_array(_JSON.encode(layout))])
    _send(mailbox, corrections)

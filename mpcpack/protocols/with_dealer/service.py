"""The dealer's process."""

from typing import Any

from mpcpack.protocols.with_dealer import operations, supply  # noqa: F401  (the recipes)
from mpcpack.protocols.with_dealer.dealer import Dealer
from mpcpack.protocols.with_dealer.tuples import DealerClient as DealerClient
from mpcpack.wire.communicator import PartyCommunicator
from mpcpack.wire.mailbox import SERVICE, Mailbox
from mpcpack.wire.steps import refuse_between_hosts

_MOST_REQUEST_BYTES = 1 << 16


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


def serve_requests(mailbox: Mailbox, keys: list[bytes]) -> None:
    """Answers rank 0 until it is dismissed. `keys` has the key in common with each party."""
    dealer = Dealer(keys)
    while True:
        header, request = mailbox.receive(0, SERVICE, _MOST_REQUEST_BYTES)
        if not len(request):
            return
        if header == SERVICE + supply.CODE:
            refuse_between_hosts("@mpcpack.dealt", "a dealer runs no code that it is sent")
            supply.run_code(mailbox, dealer, request.tobytes())
        else:
            supply.answer(mailbox, dealer, request.tobytes())

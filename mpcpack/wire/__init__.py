"""Messages between parties.

CrypTen -> communicator -> steps -> mailbox -> for each peer: gloo, shm or tls
           (tensors)       (checks, cost, delay, faults, transcript)
"""

from typing import TYPE_CHECKING

from mpcpack._lazy import lazy_names

if TYPE_CHECKING:
    from mpcpack.wire.conditions import Fault, Network
    from mpcpack.wire.cost import Cost
    from mpcpack.wire.steps import off_the_record

__all__ = ["Cost", "Fault", "Network", "off_the_record"]

__getattr__ = lazy_names(
    __name__, {"conditions": "Fault Network", "cost": "Cost", "steps": "off_the_record"}
)

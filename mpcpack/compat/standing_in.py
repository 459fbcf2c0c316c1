"""Puts something else in the place of CrypTen's communicator, or of torch's calls beneath it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from mpcpack.compat.patching import Method, replacing, wrapping


@contextmanager
def standing_alone(communicator: Any, seed: int) -> Iterator[None]:
    """Inside the block CrypTen is initialized, with this communicator and generators of its own."""
    import crypten
    import torch
    from crypten.communicator import DistributedCommunicator, InProcessCommunicator

    from mpcpack.compat.keystreams import Keys, key_from_seed

    def init(config_file: Any = None, *args: Any, **kwargs: Any) -> None:
        if config_file is not None:
            crypten.cfg.load_config(config_file)

    methods = {
        "get": lambda cls: communicator,
        "is_initialized": lambda cls: True,
        "shutdown": lambda cls: None,
    }
    with (
        replacing(crypten, init=init),
        replacing(DistributedCommunicator, instance=communicator, **methods),
        replacing(InProcessCommunicator, **methods),
        # The keys of a lone party make every sharing of zero cancel out.
        replacing(Keys, current=Keys(0, 1, key_from_seed(seed), {})),
        ExitStack() as undo,
    ):
        undo.callback(crypten.generators.update, dict(crypten.generators))
        for name, offset in {"prev": 1, "next": 1, "local": 2, "global": 3}.items():
            generator = torch.Generator().manual_seed(seed + offset)
            crypten.generators[name] = {torch.device("cpu"): generator}
        yield


def wrapping_distributed(calls: Mapping[str, Method]) -> AbstractContextManager[None]:
    """Each takes the place of a function of `torch.distributed`, and gets that first."""
    import torch.distributed as dist

    return replacing(dist, **{name: wrapping(calls[name], getattr(dist, name)) for name in calls})

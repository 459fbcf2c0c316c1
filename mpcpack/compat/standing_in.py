"""Puts something else in the place of CrypTen's communicator, or of torch's calls beneath it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from mpcpack.compat.patching import Wrap, intercept


def instead(replacement: Any) -> Wrap:
    return lambda original: replacement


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

    replacements = [(DistributedCommunicator, "instance", communicator), (crypten, "init", init)]
    for kind in (DistributedCommunicator, InProcessCommunicator):
        replacements += [
            (kind, "get", lambda cls: communicator),
            (kind, "is_initialized", lambda cls: True),
            (kind, "shutdown", lambda cls: None),
        ]
    with ExitStack() as stack:
        stack.callback(crypten.generators.update, dict(crypten.generators))
        # The keys of a lone party make every sharing of zero cancel out.
        stack.enter_context(
            intercept(Keys, "current", instead(Keys(0, 1, key_from_seed(seed), {})))
        )
        for name, offset in {"prev": 1, "next": 1, "local": 2, "global": 3}.items():
            generator = torch.Generator().manual_seed(seed + offset)
            crypten.generators[name] = {torch.device("cpu"): generator}
        for owner, name, replacement in replacements:
            stack.enter_context(intercept(owner, name, instead(replacement)))
        yield


@contextmanager
def wrapping_distributed(calls: Mapping[str, Wrap]) -> Iterator[None]:
    """Inside the block, each named function of `torch.distributed` is `wrap(original)`."""
    import torch.distributed

    with ExitStack() as stack:
        for name, wrap in calls.items():
            stack.enter_context(intercept(torch.distributed, name, wrap))
        yield

"""CrypTen's process-wide state and its communicator, as a rank or a simulation needs them."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import crypten
import torch
import torch.distributed as dist
from crypten.communicator import DistributedCommunicator, InProcessCommunicator
from crypten.mpc.provider.ttp_provider import TTPClient
from omegaconf import OmegaConf

from mpcpack.compat import starting
from mpcpack.compat.keystreams import Keys, key_from_seed
from mpcpack.compat.launching import forked_parties
from mpcpack.compat.parties import config_snapshot
from mpcpack.compat.patching import Method, replacing, wrapping


def reset_crypten(config: dict[str, Any]) -> None:
    """Sets the config, and forgets what the last job left in CrypTen."""
    if config_snapshot() != config:
        crypten.cfg.set_config(OmegaConf.create(config))
    crypten.set_grad_enabled(True)
    crypten.set_default_cryptensor_type("mpc")
    for provider in vars(crypten.mpc)["__SUPPORTED_PROVIDERS"].values():
        provider.__init__()  # empties its traced requests and cached tuples


@contextmanager
def restoring_crypten() -> Iterator[None]:
    """Puts back what `reset_crypten` and `set_dealer_client` change."""
    with ExitStack() as undo:
        undo.callback(crypten.cfg.set_config, crypten.cfg.config)
        crypten.cfg.set_config(OmegaConf.create(config_snapshot()))
        undo.callback(crypten.set_grad_enabled, crypten.CrypTensor.AUTOGRAD_ENABLED)
        undo.callback(crypten.set_default_cryptensor_type, crypten.get_default_cryptensor_type())
        undo.callback(set_dealer_client, TTPClient._TTPClient__instance)
        for provider in vars(crypten.mpc)["__SUPPORTED_PROVIDERS"].values():
            undo.callback(vars(provider).update, dict(vars(provider)))
        flags = vars(crypten.communicator)
        undo.callback(flags.update, __use_threads=flags["__use_threads"])
        flags["__use_threads"] = False
        yield


def add_provider(provider: Any) -> None:
    """Makes `crypten.mpc.get_default_provider()` give it where the config has its NAME."""
    vars(crypten.mpc)["__SUPPORTED_PROVIDERS"][provider.NAME] = provider


def set_dealer_client(client: object) -> None:
    TTPClient._TTPClient__instance = client


def _keeping_the_jobs_choices(load_config: Method, config: Any, config_file: Any) -> None:
    before = config_snapshot()["mpc"]
    load_config(config, config_file)
    if config is crypten.cfg:
        config.mpc.engine = before["engine"]
        if config.mpc.provider == "TFP":  # as CrypTen's stock file says, or by default
            config.mpc.provider = before["provider"]


@contextmanager
def communicating_through(communicator: Any) -> Iterator[None]:
    """Runs `crypten.init()` on this communicator.

    The launcher owns the connections, but a script written to stand alone still calls `init` and
    `uninit`. From here on those only take up the communicator and let go of it.
    """

    def place() -> list[str | None]:
        return [os.environ.get(name) for name in ("RANK", "RENDEZVOUS", "MASTER_PORT")]

    pid, own_place = os.getpid(), place()

    def attach(cls: type, *args: Any, **kwargs: Any) -> None:
        DistributedCommunicator.instance = communicator

    def detach(cls: type) -> None:
        DistributedCommunicator.instance = None

    def attached(cls: type) -> bool:
        return DistributedCommunicator.instance is not None  # there may be no process group

    def init_again(config_file: Any = None, party_name: Any = None, device: Any = None) -> None:
        if os.getpid() != pid and place() != own_place:
            refuse_fork()  # a launcher's child, which would talk on this rank's connections
        if config_file is not None:
            crypten.cfg.load_config(config_file)
        crypten.communicator._init(use_threads=False)
        if party_name is not None:
            communicator.set_name(party_name)

    def refuse_fork(*args: Any, **kwargs: Any) -> None:
        starting.refuse_parties_in_script()
        raise RuntimeError(
            "This code starts parties of its own, as crypten.mpc.run_multiprocess does, but it is "
            "already running as a party. Call the function directly, or run the script with "
            "plain python."
        )

    config = type(crypten.cfg)
    with replacing(
        DistributedCommunicator, initialize=attach, shutdown=detach, is_initialized=attached
    ):
        crypten.init()
        with (
            replacing(crypten, init=init_again),
            replacing(config, load_config=wrapping(_keeping_the_jobs_choices, config.load_config)),
            replacing(forked_parties, run_forks=refuse_fork),
        ):
            yield


@contextmanager
def without_debugging_aids(refuse: Callable[[str, str], None]) -> Iterator[None]:
    """Calls `refuse(what, why)` in their place. Validation hides its setting while it opens."""

    def refusing(what: str, why: str) -> Method:
        return lambda *args, **kwargs: refuse(what, why)

    validation = refusing("cfg.debug.validation_mode", "it opens secrets to every party")
    with (
        replacing(crypten, manual_seed=refusing("crypten.manual_seed", "it fixes the masks")),
        replacing(crypten.debug, validate_correctness=validation),
    ):
        yield


@contextmanager
def standing_alone(communicator: Any, seed: int) -> Iterator[None]:
    """Inside the block CrypTen is initialized, with this communicator and generators of its own."""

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
    return replacing(dist, **{name: wrapping(calls[name], getattr(dist, name)) for name in calls})

"""CrypTen's process-wide state, as a party that runs one job after another needs it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mpcpack.compat import starting
from mpcpack.compat.patching import Method, replacing, wrapping


def config_snapshot() -> dict[str, Any]:
    """CrypTen's current config as plain dicts. OmegaConf's own way outlasts an empty job."""
    return _plain(sys.modules["crypten.config"].cfg.config)


def _plain(node: Any) -> Any:
    children = vars(node).get("_content")
    if not isinstance(children, dict):
        from omegaconf import OmegaConf

        return OmegaConf.to_container(node)
    return {
        key: state["_val"] if "_val" in (state := vars(child)) else _plain(child)
        for key, child in children.items()
    }


def reset_crypten(config: dict[str, Any]) -> None:
    """Sets the config, and forgets what the last job left in CrypTen."""
    import crypten
    from omegaconf import OmegaConf

    if config_snapshot() != config:
        crypten.cfg.set_config(OmegaConf.create(config))
    crypten.set_grad_enabled(True)
    crypten.set_default_cryptensor_type("mpc")
    for provider in vars(crypten.mpc)["__SUPPORTED_PROVIDERS"].values():
        provider.__init__()  # empties its traced requests and cached tuples


@contextmanager
def restoring_crypten() -> Iterator[None]:
    """Puts back what `reset_crypten` and `set_dealer_client` change."""
    import crypten
    from crypten.mpc.provider.ttp_provider import TTPClient
    from omegaconf import OmegaConf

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


_STOCK = ("crypten.", "torch", "mpcpack.", "builtins", "collections", "numpy", "_codecs")


def _registries() -> list[dict[str, Any]]:
    crypten = sys.modules["crypten"]
    return [
        vars(crypten.common.serial.RestrictedUnpickler)["_RestrictedUnpickler__SAFE_CLASSES"],
        crypten.gradients.FUNCTION_REGISTRY,
        crypten.CrypTensor.__CRYPTENSOR_TYPES__,
    ]


def registrations() -> list[tuple[int, str, type]]:
    """The program's own safe classes, autograd functions and tensor types, as a fork would have."""
    if "crypten.optim" not in sys.modules:
        return []
    return [
        (number, name, cls)
        for number, registry in enumerate(_registries())
        for name, cls in registry.items()
        if isinstance(cls, type) and not cls.__module__.startswith(_STOCK)
    ]


@contextmanager
def registered(entries: list[tuple[int, str, type]]) -> Iterator[None]:
    registries = _registries()
    added = [entry for entry in entries if registries[entry[0]].get(entry[1]) is not entry[2]]
    for number, name, cls in added:
        registries[number][name] = cls
    try:
        yield
    finally:
        for number, name, _ in added:
            registries[number].pop(name, None)


def add_provider(provider: Any) -> None:
    """Makes `crypten.mpc.get_default_provider()` give it where the config has its NAME."""
    import crypten

    vars(crypten.mpc)["__SUPPORTED_PROVIDERS"][provider.NAME] = provider


def set_dealer_client(client: object) -> None:
    from crypten.mpc.provider.ttp_provider import TTPClient

    TTPClient._TTPClient__instance = client


def _keeping_the_jobs_choices(load_config: Method, config: Any, config_file: Any) -> None:
    before = config_snapshot()["mpc"]
    load_config(config, config_file)
    if config is sys.modules["crypten"].cfg:
        config.mpc.engine = before["engine"]
        if config.mpc.provider == "TFP":  # as CrypTen's stock file says, or by default
            config.mpc.provider = before["provider"]


@contextmanager
def communicating_through(communicator: Any) -> Iterator[None]:
    """Runs `crypten.init()` on this communicator.

    The launcher owns the connections, but a script written to stand alone still calls `init` and
    `uninit`. From here on those only take up the communicator and let go of it.
    """
    import crypten
    from crypten.communicator import DistributedCommunicator

    from mpcpack.compat.launching import forked_parties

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
    import crypten

    def refusing(what: str, why: str) -> Method:
        return lambda *args, **kwargs: refuse(what, why)

    validation = refusing("cfg.debug.validation_mode", "it opens secrets to every party")
    with (
        replacing(crypten, manual_seed=refusing("crypten.manual_seed", "it fixes the masks")),
        replacing(crypten.debug, validate_correctness=validation),
    ):
        yield

"""A unittest base class whose tests run on every rank, as those on CrypTen's do."""

import os
import random
import sys
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from mpcpack.errors import DesyncError, PartyError
from mpcpack.runtime.identity import current_party
from mpcpack.runtime.options import parse_options
from mpcpack.runtime.processes.console import Console
from mpcpack.runtime.processes.forking import start_fork_server
from mpcpack.runtime.processes.pool import Pool
from mpcpack.runtime.rank.uplink import send_notice
from mpcpack.runtime.shipping.calls import why_it_cannot_travel
from mpcpack.testing.defaults import TIMEOUT, body_of, inherited, running_with

__unittest = True  # hides this module's frames from unittest's tracebacks
_as_defined: WeakKeyDictionary[type, dict[str, Any]] = WeakKeyDictionary()


@lru_cache(maxsize=1)
def _pool_of(cls: type) -> Pool:
    """Ranks stay warm within one class, so what its setUp leaves in them reaches no other."""
    return Pool()


def _dismiss(cls: type) -> None:
    _pool_of(cls).close()


class RankTest:
    """One test as a rank runs it: on a new instance, after that instance's setUp."""

    def __init__(self, case: "MultiProcessTestCase") -> None:
        self._class, self._name = type(case), case._testMethodName
        self.given = dict(case._mpc_given)
        defined = _as_defined.get(type(case), {})
        # A rank that imports the class has not run setUpClass.
        self._class_state = {
            name: value
            for name, value in vars(type(case)).items()
            if not name.startswith("_")
            and defined.get(name, defined) is not value
            and why_it_cannot_travel(value, case.world_size) is None
        }

    @property
    def test_method(self) -> Callable[..., Any]:
        return getattr(self._class, self._name)

    def __call__(self, /, **example: Any) -> None:
        for name, value in self._class_state.items():
            setattr(self._class, name, value)
        case, party = self._class(self._name), current_party()
        vars(case).update(self.given, rank=party.rank, world_size=party.world_size)
        # Tests written for CrypTen's class draw each party's own seeds from `random`.
        random.seed(f"{random.random()} {party.rank}")
        try:
            case.setUp()
            if example:
                body_of(self.test_method)(case, **example)
            else:
                getattr(case, self._name)()
        finally:
            while case._cleanups:  # doCleanups would swallow their errors
                function, args, kwargs = case._cleanups.pop()
                function(*args, **kwargs)


class _SkipListener(Console):
    reason: str | None = None

    def notice(self, rank: int, value: Any) -> None:
        self.reason = value


def _run_or_skip(test: RankTest, options: dict[str, Any]) -> None:
    try:
        with running_with(options):
            test()
    except unittest.SkipTest as skip:
        send_notice(str(skip))  # returning lets the other ranks go on, and perhaps fail


class MultiProcessTestCase(unittest.TestCase):
    """Runs each test method on every rank. It replaces CrypTen's class of the same name.

    `setUp` runs first in the test process, where `rank` is -1, and then in each rank. `tearDown`
    runs in the test process. `MPC_OPTIONS` takes the options of `mpcpack.launch`.
    """

    MAIN_PROCESS_RANK = -1
    DEFAULT_DEVICE = "cpu"
    DEFAULT_WORLD_SIZE = 2
    MPC_OPTIONS: ClassVar[dict[str, Any]] = {}

    _cleanups: list[Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _as_defined[cls] = {name: value for name, value in vars(cls).items() if name[0] != "_"}

    def __init__(self, methodName: str = "runTest") -> None:
        import torch

        super().__init__(methodName)
        self.device = torch.device(self.DEFAULT_DEVICE)
        self.default_tolerance = 0.5
        self.rank = self.MAIN_PROCESS_RANK
        self.world_size = self.DEFAULT_WORLD_SIZE
        self._mpc_options = dict(self.MPC_OPTIONS)
        if self.DEFAULT_WORLD_SIZE != MultiProcessTestCase.DEFAULT_WORLD_SIZE:
            self._mpc_options.setdefault("world_size", self.DEFAULT_WORLD_SIZE)
        self._mpc_given: dict[str, Any] = {}
        self._mpc_run: Callable[[RankTest, dict[str, Any]], None] = self._run_under_unittest
        self._mpc_known = {*vars(self), "_mpc_known", methodName, "tearDown"}

    def setUp(self, world_size: int | None = None) -> None:
        super().setUp()
        if self.rank == self.MAIN_PROCESS_RANK and world_size is not None:
            self.world_size = world_size

    @contextmanager
    def subTest(self, *message: Any, **params: Any) -> Iterator[None]:
        """In a rank, a skip ends only the subtest. A failure ends the test: others may wait."""
        __tracebackhide__ = True
        if self.rank == self.MAIN_PROCESS_RANK:
            with super().subTest(*message, **params):
                yield
            return
        try:
            yield
        except unittest.SkipTest:
            pass
        except Exception as error:
            described = [*map(repr, message), *(f"{key}={one!r}" for key, one in params.items())]
            error.add_note(f"in subTest({', '.join(described)})")
            raise

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        from crypten.config import cfg

        self._mpc_given = {  # by pytest fixtures
            name: value for name, value in vars(self).items() if name not in self._mpc_known
        }
        before = cfg.config
        try:
            return super().run(result)
        finally:
            cfg.set_config(before)

    def _callSetUp(self) -> None:
        """setUp starts from a config with the options in it, and has the last word."""
        from crypten.config import cfg
        from omegaconf import OmegaConf

        self.world_size = self._mpc_options.get("world_size", self.world_size)
        given = {name: self._mpc_options.get(name) for name in ("config", "engine", "provider")}
        cfg.set_config(OmegaConf.create(parse_options(self.world_size, given).crypten_config()))
        self.setUp()

    def _callTestMethod(self, method: Callable[[], Any]) -> None:
        __tracebackhide__ = True
        from crypten.config import cfg

        settled = {"world_size": self.world_size, "provider": cfg.mpc.provider}
        in_the_config = {"engine": None, "config": None}
        self._mpc_run(RankTest(self), self._mpc_options | settled | in_the_config)

    def _run_under_unittest(self, test: RankTest, given: dict[str, Any]) -> None:
        cls: Any = type(self)
        pool = _pool_of(cls)
        self.addClassCleanup(_dismiss, cls)  # the class travels, so it cannot hold the pool
        options = parse_options(given.pop("world_size"), {"timeout": TIMEOUT, **given})
        if options.seed is None:
            options = replace(options, seed=int.from_bytes(os.urandom(4), "little"))
        listener = _SkipListener()
        try:
            pool.run(_run_or_skip, (test, inherited(options)), {}, options, listener)
        except PartyError as error:
            # Ranks that wait for one that has skipped are not at fault.
            if listener.reason is None or pool.failures or not isinstance(error, DesyncError):
                message = f"{error}\nReplay with MPC_OPTIONS = {{'seed': {options.seed}}}"
                if isinstance(error.__cause__, self.failureException):
                    raise self.failureException(message) from None
                raise type(error)(message, error.rank) from error.__cause__
        if listener.reason is not None:
            self.skipTest(listener.reason)


# So that the server imports torch while the tests do. Under pytest, the plugin decides.
if not {"pytest", "mpcpack.runtime.rank.loop"} & sys.modules.keys():
    start_fork_server()

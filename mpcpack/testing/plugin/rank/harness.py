"""The harness around a test's body, inside a rank."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import pytest

from mpcpack.runtime.identity import current_party
from mpcpack.runtime.rank import uplink
from mpcpack.testing.plugin.rank import examples
from mpcpack.testing.plugin.rank.endings import Reporter
from mpcpack.testing.plugin.rank.fixtures import Fixtures, RankFixture, attributes_of
from mpcpack.testing.plugin.rank.namespaces import Namespace
from mpcpack.testing.plugin.rank.patches import Patch
from mpcpack.testing.plugin.rank.relaying import Relay, is_the_rank
from mpcpack.wire.steps import OutOfStep, off_the_record
from mpcpack.wire.transports.interface import LinkLost

LEAVING = (KeyboardInterrupt, pytest.exit.Exception)


def _pass_breakpoint(*args: Any, **kwargs: Any) -> None:
    print("Passed a breakpoint: with --mpc-inline-rank, only that rank stops.", file=sys.stderr)


@dataclass
class Harness:
    """Called on every rank in place of `fn`."""

    fn: Callable[..., Any]
    world_size: int
    inline_rank: int | None
    relay: Relay
    reporter: Reporter | None  # None leaves a failure to PartyError
    patches: Sequence[Patch]
    fixtures: Sequence[RankFixture]  # in the order of their set-up
    checks: list[Callable[[], AbstractContextManager[None]]]  # around `fn` alone
    is_example: bool = False
    is_timed: bool = False
    trace: bool = False
    _namespaces: list[Namespace] = field(default_factory=list)
    _failure: BaseException | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Only while the job is pickled does it show which of a module's globals can travel."""
        functions = [getattr(self.fn, "test_method", self.fn), *(x.function for x in self.fixtures)]
        return vars(self) | {"_namespaces": [Namespace(fn, self.world_size) for fn in functions]}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = None
        with self.relay.relaying() as monkeypatch:
            self._namespaces[0].publish(monkeypatch)
            if self.inline_rank is not None and not uplink.is_inline():
                for name in ("sys.breakpointhook", "pdb.set_trace", "pytest.set_trace"):
                    monkeypatch.setattr(name, _pass_breakpoint)
            # The body's failure is reported first, since a teardown may wait for other ranks.
            with self._reporting(), Fixtures() as fixtures, self._reporting():
                for patch in self.patches:
                    patch.apply(monkeypatch)
                with off_the_record():
                    attributes = attributes_of(self.fn) if self.reporter else {}
                    attributes.update(fixtures.resolve(attributes))
                    for fixture in self.fixtures:
                        fixtures.value(fixture)
                    kwargs = fixtures.resolve(kwargs) if self.reporter else kwargs
                result = self._call(args, kwargs)
        # What a test returns is a mistake to report, and may be a share that cannot be sent.
        return repr(type(result)) if self.reporter and result is not None else result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with ExitStack() as stack:
            for check in self.checks:
                stack.enter_context(check())
            if self.is_example:
                imports = self._namespaces[0].imports_hypothesis
                stack.enter_context(examples.running(imports, self.is_timed))
            if self.trace and current_party().rank == (self.inline_rank or 0):
                return uplink.step_through(self.fn, *args, **kwargs)
            return self.fn(*args, **kwargs)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OutOfStep, LinkLost):
            raise
        except BaseException as error:
            if uplink.is_inline() and isinstance(error, LEAVING):
                raise
            if self.reporter is None or error is self._failure or not is_the_rank():
                raise
            # After a skip, returning and not raising lets the other ranks go on, and perhaps fail.
            if self.reporter.report(error):
                self._failure = error
                raise

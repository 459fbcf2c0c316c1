"""Sends the jobs of one test to ranks, after the shared fixtures that they need."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from mpcpack import numerics
from mpcpack.compat.settings import flatten
from mpcpack.errors import PartyError
from mpcpack.runtime.options import Options
from mpcpack.runtime.processes.pool import Outcome, shape_of
from mpcpack.testing.defaults import derived_seed, inherited, running_with
from mpcpack.testing.plugin import controller, tracebacks
from mpcpack.testing.plugin.controller.costs import Tab
from mpcpack.testing.plugin.controller.fixture_transfer import FixtureTransfer
from mpcpack.testing.plugin.controller.listening import Listener
from mpcpack.testing.plugin.controller.marker import Plan
from mpcpack.testing.plugin.controller.shared_fixtures import SharedFixture, shared_among
from mpcpack.testing.plugin.controller.verdicts import fail, judge, report_subtest
from mpcpack.testing.plugin.controller.warm_parties import Owner, Ranks, WarmParties
from mpcpack.testing.plugin.flags import ITEM, SETTINGS
from mpcpack.testing.plugin.rank import fixtures
from mpcpack.testing.plugin.rank.endings import Reporter
from mpcpack.testing.plugin.rank.harness import Harness
from mpcpack.testing.plugin.rank.relaying import Relay
from mpcpack.testing.plugin.rank.unraisable import warning_of_uncaught_exceptions

__tracebackhide__ = True


class Jobs:
    def __init__(
        self, item: pytest.Function, transfer: FixtureTransfer, pool: WarmParties, seed: int
    ) -> None:
        self._item, self._config = item, item.config
        self._transfer, self._pool, self._seed = transfer, pool, seed
        self._count = 0
        self._example: controller.examples.ExampleRun | None = None
        self.tab = Tab(item)
        self.owner: Owner = None

    @contextmanager
    def within(self, example: "controller.examples.ExampleRun") -> Iterator[None]:
        """Every example has the same seeds, so that one fails alike whichever came before it."""
        self._example, self._count = example, 0
        try:
            yield
        finally:
            self._example = None
            self.tab.clear()
            example.pass_on()
        example.check_deadline()

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        plan: Plan,
        *,
        is_body: bool,
    ) -> Outcome:
        """Runs a test's body on every rank, or else one call of the `parties` fixture's `run`."""
        transfer, options = self._transfer, plan.options
        shared = shared_among([*self._item.funcargs.values(), *transfer.fixtures])
        harness = self._harness(fn, plan, transfer, [*shared, *transfer.fixtures])
        if self._example is not None:
            harness.is_example, harness.is_timed = True, self._example.deadline is not None
        harness.trace = is_body and self._config.getoption("trace", False)
        harness.reporter = harness.reporter if is_body else None
        if self._config.stash[SETTINGS].check_ranges:
            harness.checks.append(numerics.checking_ranges)
        self._count += 1
        if options.seed is None:
            options = replace(options, seed=derived_seed(self._seed, self._count))
        with self._ranks(plan, shared) as ranks:
            outcome = self._send(ranks, harness, args, kwargs, transfer, options)
        self.tab.add(outcome.cost, options)
        return outcome

    def _harness(
        self, fn: Callable[..., Any], plan: Plan, transfer: FixtureTransfer, needs: Sequence[Any]
    ) -> Harness:
        checks: Any = [
            partial(running_with, inherited(plan.options)),
            partial(warning_of_uncaught_exceptions, tracebacks.start_of(self._item)),
        ]
        relay, reporter, patches = Relay(self._config), Reporter(self._item), transfer.patches()
        size = plan.options.world_size
        return Harness(fn, size, plan.inline_rank, relay, reporter, patches, needs, checks)

    def _send(
        self,
        ranks: Ranks,
        harness: Harness,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        transfer: FixtureTransfer,
        options: Options,
        when: str = "call",
    ) -> Outcome:
        """Raises whatever pytest should make of the job. Without a reporter that is its error."""
        item = self._config.stash[ITEM]  # a later test's, when a shared fixture is torn down
        is_call, example = harness.reporter is None, self._example
        listener = Listener(item, options.world_size, example, when, is_call)
        error, outcome = None, Outcome()
        try:
            with transfer.pickling():
                outcome = ranks.run(harness, args, kwargs, options, listener)
        except PartyError as caught:
            error = caught
        except Exception:
            call = (args, kwargs) if is_call else ((), {})
            if not (complaint := transfer.why_not_sent(ranks, options, harness.fn, *call)):
                raise
            if is_call:
                raise TypeError(complaint) from None
            fail(complaint)
        finally:
            listener.show_warnings()
            # Of hundreds of examples, only those that Hypothesis shows are of interest.
            if example is None or (example.is_final and (is_call or error)):
                listener.add_sections()
        if not is_call:
            self._judge(error, listener, ranks, transfer, options)
        elif error is not None:
            if (cause := error.__cause__) is not None:
                cause.__traceback__ = tracebacks.users_traceback(cause.__traceback__)
            raise error.with_traceback(None) from cause
        return outcome

    def _judge(
        self,
        error: PartyError | None,
        listener: Listener,
        ranks: Ranks,
        transfer: FixtureTransfer,
        options: Options,
    ) -> None:
        failures, endings = ranks.failures, listener.endings.pop(None, [])
        # An exception that no harness has reported came while the job was loaded.
        is_unheard = not endings and any(each.report.kind == "raised" for each in failures)
        if is_unheard and (complaint := transfer.why_not_sent(ranks, options, id, (), {})):
            fail(complaint)
        if listener.quit_debugger:
            pytest.exit("Quitting debugger")
        plugins = self._config.pluginmanager
        if listener.opened_debugger and (invoker := plugins.get_plugin("pdbinvoke")):
            # --pdb has had its turn in the rank. In this process it would show only the harness.
            plugins.unregister(invoker)
            self._item.addfinalizer(partial(plugins.register, invoker, "pdbinvoke"))
        for subtest, own in listener.endings.items():
            verdict = judge(None, own, [], options.world_size)
            if self._example is None and (verdict or not error):
                report_subtest(transfer.subtests, subtest, verdict)
            elif verdict and any(ending.kind == "failed" for ending in own):
                raise verdict  # only a failure of the example is shrunk
        if verdict := judge(error, endings, failures, options.world_size):
            raise verdict

    @contextmanager
    def _ranks(self, plan: Plan, shared: list[SharedFixture]) -> Iterator[Ranks]:
        options, owner = plan.options, self._item if plan.fresh else self.owner
        config = options.crypten_config()
        shape, setting = shape_of(options, config), (config, options.engine) if shared else None
        with self._pool.lend(shape, plan.inline_rank, owner, setting) as ranks:
            ranks.outlive_failures = bool(shared or ranks.held or self._example)
            if shared:
                ranks.start(shape)  # ranks that died while idle hold nothing
                ranks.setting = setting
            for fixture in shared:
                if fixture not in ranks.held:
                    self._set_up(fixture, ranks, plan, config)
            yield ranks

    def _set_up(
        self, fixture: SharedFixture, ranks: Ranks, plan: Plan, config: dict[str, Any]
    ) -> None:
        # The teardown comes when this test's fixtures have long put the config back.
        options = replace(plan.options, config=dict(flatten(config)), seed=fixture.seed)
        options = replace(options, faults=(), network=None, record=False)
        set_up: Any = partial(fixtures.set_up, fixture.key, fixture.recipe, fixture.cls)
        set_up.__wrapped__ = fixture.recipe.function
        harness = self._harness(set_up, plan, fixture.transfer, shared_among([fixture.recipe]))

        def run(job: Callable[..., Any], when: str) -> None:
            with fixture.surroundings():
                self._send(ranks, replace(harness, fn=job), (), {}, fixture.transfer, options, when)

        def tear_down() -> None:
            try:
                run(partial(fixtures.tear_down, fixture.key), "teardown")
            except (Exception, pytest.fail.Exception) as error:
                fixture.errors.append(error)

        run(set_up, "call")
        if ranks.shape is None:
            fail(
                f"The fixture {fixture.name!r} cannot be shared, since its ranks had to end: it "
                "left a message unread, or destroyed torch's process group."
            )
        ranks.held[fixture] = tear_down
        fixture.holders.add(ranks)

"""Sends the jobs of one test to ranks, after the shared fixtures that they need."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from mpcpack.compat.settings import flatten
from mpcpack.errors import PartyError
from mpcpack.runtime.options import Options
from mpcpack.runtime.processes.pool import Outcome, shape_of
from mpcpack.testing.defaults import inherited
from mpcpack.testing.plugin import tracebacks
from mpcpack.testing.plugin.controller import costs, seeds
from mpcpack.testing.plugin.controller.examples import ExampleRun
from mpcpack.testing.plugin.controller.fixture_transfer import FixtureTransfer
from mpcpack.testing.plugin.controller.listening import Listener
from mpcpack.testing.plugin.controller.reports import Reports
from mpcpack.testing.plugin.controller.shared_fixtures import SharedFixture, shared_among
from mpcpack.testing.plugin.controller.verdicts import judge
from mpcpack.testing.plugin.controller.warm_parties import Ranks, pool_of, ranks_of
from mpcpack.testing.plugin.flags import ITEM, SETTINGS
from mpcpack.testing.plugin.marker import Plan, why_not_inline
from mpcpack.testing.plugin.messages import Orders
from mpcpack.testing.plugin.rank import fixtures
from mpcpack.testing.plugin.rank.harness import Harness
from mpcpack.testing.plugin.rank_coverage import coverage_settings


class Jobs:
    def __init__(
        self, item: pytest.Function, transfer: FixtureTransfer, reports: Reports, seed: int
    ) -> None:
        self._item, self._config, self._settings = item, item.config, item.config.stash[SETTINGS]
        self._transfer, self._reports, self._seed = transfer, reports, seed
        self._count = 0
        self._example: ExampleRun | None = None
        self._failed: set[Ranks] = set()
        self._used: set[Ranks] = set()
        self._has_warned = False
        self.tab = costs.Tab(item)
        self.owner: pytest.Class | None = None  # of ranks that no other class gets

    @contextmanager
    def within(self, example: ExampleRun) -> Iterator[None]:
        """Every example has the same seeds, so that one fails alike whichever came before it."""
        self._example, self._count = example, 0
        try:
            yield
        finally:
            self._example = None
            self.tab.clear()

    def run_body(self, fn: Callable[..., Any], named: dict[str, Any], plan: Plan) -> Outcome:
        """Runs a test's body on every rank, and raises whatever pytest should make of it."""
        __tracebackhide__ = True
        transfer, options = self._transfer, plan.options
        with self._ranks(plan) as ranks, transfer.with_rank_fixtures_on_self(fn):
            harness = partial(Harness, fn, named, self._orders(plan))
            outcome = self._judged(ranks, harness, fn, transfer, self._seeded(options))
        self.tab.add(outcome.cost, options)
        return outcome

    def run_call(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], plan: Plan
    ) -> Outcome:
        """One call of the `parties` fixture's `run`."""
        __tracebackhide__ = True
        options = plan.options
        listener = Listener(self._item, options.world_size, self._example, in_test_process=True)
        with self._ranks(plan) as ranks:
            harness = Harness(fn, {}, self._orders(plan)._replace(style=None, trace=False))
            try:
                with self._transfer.pickling():
                    outcome = ranks.run(harness, args, kwargs, self._seeded(options), listener)
            except PartyError as error:
                if (cause := error.__cause__) is not None:
                    cause.__traceback__ = tracebacks.users_traceback(cause.__traceback__)
                raise error.with_traceback(None) from cause
            except TypeError as error:
                complaint = self._transfer.why_not_sent(fn, args, kwargs, options.world_size)
                raise TypeError(complaint or str(error)) from None
            finally:
                listener.show_warnings()
                listener.add_sections()
        self.tab.add(outcome.cost, options)
        return outcome

    def _seeded(self, options: Options) -> Options:
        self._count += 1
        self._reports.ranks_seed = options.seed
        if options.seed is not None:
            return options
        return replace(options, seed=seeds.derive(self._seed, self._count))

    def _judged(
        self,
        ranks: Ranks,
        make_harness: Callable[[], Harness],
        fn: Callable[..., Any],
        transfer: FixtureTransfer,
        options: Options,
        when: str = "call",
    ) -> Outcome:
        __tracebackhide__ = True
        world_size, reports = options.world_size, self._reports
        item = self._config.stash[ITEM]  # a later test's, when a shared fixture is torn down
        listener = Listener(item, world_size, self._example, when=when)
        error, outcome = None, Outcome()
        try:
            with transfer.pickling():
                outcome = ranks.run(make_harness(), (), {}, options, listener)
        except PartyError as caught:
            error = caught
        except Exception:
            if complaint := transfer.why_not_sent(fn, (), {}, world_size):
                reports.fail(complaint)
            raise
        finally:
            listener.show_warnings()
            # Of hundreds of examples, only those that Hypothesis shows are of interest.
            if self._example is None or (self._example.is_final and error is not None):
                listener.add_sections()
        failures = ranks.failures
        if complaint := transfer.why_not_loaded(failures, ranks, options):
            reports.fail(complaint)
        if listener.quit_debugger:
            pytest.exit("Quitting debugger")
        if listener.opened_debugger:
            reports.keep_debugger_closed()
        for subtest, endings in listener.subtests.items():
            verdict = judge(None, endings, [], world_size)
            if self._example is None and (verdict is not None or error is None):
                reports.add_subtest(transfer.subtests, subtest, verdict)
            elif verdict is not None and verdict.longrepr is not None:
                raise reports.note(verdict)  # only a failure of the example is shrunk
        if verdict := judge(error, listener.endings, failures, world_size):
            raise reports.note(verdict)
        return outcome

    def _shared(self) -> list[SharedFixture]:
        return shared_among([*self._item.funcargs.values(), *self._transfer.fixtures])

    @contextmanager
    def _ranks(self, plan: Plan) -> Iterator[Ranks]:
        __tracebackhide__ = True
        options, owner = plan.options, self._item if plan.fresh else self.owner
        config, shared = options.crypten_config(), self._shared()
        shape, setting = shape_of(options, config), (config, options.engine) if shared else None
        lending: AbstractContextManager[Ranks] = (
            nullcontext(ranks_of(owner)) if owner else pool_of(self._config).lend(shape, setting)
        )
        with lending as ranks:
            self._place_inline(ranks, plan)
            ranks.outlive_failures = bool(shared or ranks.held or self._example)
            try:
                if shared:
                    if not ranks.suits(setting):
                        ranks.close()
                    ranks.start(shape)  # ranks that died while idle hold nothing
                    ranks.setting = setting
                for fixture in shared:
                    if fixture not in ranks.held:
                        self._set_up(fixture, ranks, plan, config)
                yield ranks
            finally:
                if ranks.failures:
                    self._failed.add(ranks)
                if self._example is None:
                    self.replace_failed_ranks()

    def _place_inline(self, ranks: Ranks, plan: Plan) -> None:
        if (rank := self._settings.inline_rank) is None:
            return
        ranks.run_inline(plan.inline_rank)
        self._used.add(ranks)
        if (reason := why_not_inline(rank, plan.options)) and not self._has_warned:
            self._has_warned = True
            warning = pytest.PytestWarning(f"Rank {rank} of this test is not inline: {reason}.")
            warnings.warn_explicit(warning, None, *tracebacks.start_of(self._item))

    def finish(self) -> None:
        """An inline rank's threads and sockets stay only for a class or a shared fixture."""
        for ranks in self._used:
            if ranks.inline and not (ranks.held or self.owner):
                ranks.close()

    def replace_failed_ranks(self) -> None:
        """They were kept to tear down their fixtures, or for Hypothesis to shrink on."""
        while self._failed:
            self._failed.pop().close()

    def _set_up(
        self, fixture: SharedFixture, ranks: Ranks, plan: Plan, config: dict[str, Any]
    ) -> None:
        __tracebackhide__ = True
        # The teardown comes when this test's fixtures have long put the config back.
        options = replace(plan.options, config=dict(flatten(config)), seed=fixture.seed)
        options = replace(options, faults=(), network=None, record=False)
        orders = self._orders(plan)._replace(
            shared=[*shared_among([fixture.recipe])],
            fixtures=[],
            patches=fixture.transfer.patches(),
            check_ranges=False,
            trace=False,
            example=None,
        )

        def run(job: Callable[..., Any], when: str) -> None:
            __tracebackhide__ = True
            with fixture.surroundings():
                harness, function = partial(Harness, job, {}, orders), fixture.recipe.function
                self._judged(ranks, harness, function, fixture.transfer, options, when)

        def tear_down() -> None:
            __tracebackhide__ = True
            try:
                run(partial(fixtures.tear_down, fixture.key), "teardown")
            except (Exception, pytest.fail.Exception) as error:
                fixture.errors.append(error)

        run(fixtures.SetUp(fixture.key, fixture.recipe, fixture.cls), "call")
        if ranks.shape is None:
            self._reports.fail(
                f"The fixture {fixture.name!r} cannot be shared, since its ranks had to end: it "
                "left a message unread, or destroyed torch's process group."
            )
        ranks.held[fixture] = tear_down
        fixture.holders.add(ranks)

    def _orders(self, plan: Plan) -> Orders:
        config, loggers = self._config, list(logging.root.manager.loggerDict.items())
        return Orders(
            world_size=plan.options.world_size,
            shared=[*self._shared()],
            fixtures=self._transfer.fixtures,
            patches=self._transfer.patches(),
            warning_filters=list(warnings.filters),
            log_levels={
                name: level for name, one in loggers if (level := getattr(one, "level", 0))
            },
            coverage=coverage_settings(config.invocation_params.dir),
            check_ranges=self._settings.check_ranges,
            options=inherited(plan.options),
            verbosity=config.get_verbosity(pytest.Config.VERBOSITY_ASSERTIONS),
            place=tracebacks.start_of(self._item),
            style=tracebacks.style_of(config),
            trace=config.getoption("trace", False),
            inline_rank=plan.inline_rank,
            example=self._example.orders if self._example else None,
        )

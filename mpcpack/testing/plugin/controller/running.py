"""One MPC test, from its set-up to its report, in the test process."""

import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from types import MethodType
from typing import Any, NoReturn

import pytest

from mpcpack.errors import PartyError
from mpcpack.runtime import Parties, current_party
from mpcpack.runtime.processes.pool import Outcome, Pool, shape_of
from mpcpack.testing.plugin import marker, tracebacks
from mpcpack.testing.plugin.controller import costs, seeds
from mpcpack.testing.plugin.controller.fixture_transfer import FixtureTransfer, leaving_marks_behind
from mpcpack.testing.plugin.controller.listening import Listener
from mpcpack.testing.plugin.controller.verdicts import Verdict, judge
from mpcpack.testing.plugin.controller.warm_parties import pool_of
from mpcpack.testing.plugin.flags import SETTINGS
from mpcpack.testing.plugin.messages import Orders, RankFixture
from mpcpack.testing.plugin.rank.harness import Harness
from mpcpack.testing.plugin.rank_coverage import coverage_settings

_FIXTURE_HINT = (
    "This fixture ran in the test process, where CrypTen has no parties. "
    "Give it a `party` argument, and it runs in every rank."
)


class _TrialParties(Parties):
    def __init__(self, trial: "Trial") -> None:
        super().__init__()
        self._trial, self._options = trial, trial.plan.options

    def __enter__(self) -> Parties:
        return self

    def _run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome:
        __tracebackhide__ = True
        return self._trial.run_job(fn, args, kwargs)


class Trial:
    def __init__(self, item: pytest.Function) -> None:
        self._item, self._config = item, item.config
        self._settings = item.config.stash[SETTINGS]
        self._place = str(item.path), (item.location[1] or 0) + 1
        self._transfer = FixtureTransfer(item)
        self._tab = costs.Tab(item)
        self._has_parties = False
        self._jobs = 0
        self._verdict: Verdict | None = None
        self._seed = seeds.derive(self._settings.seed, seeds.name_of(item))
        self._cleanup = ExitStack()
        self._cleanup.enter_context(seeds.seeding_this_process(self._seed))

    @cached_property
    def marked(self) -> dict[str, Any]:
        __tracebackhide__ = True
        if complaint := marker.complaint_about(self._item):  # a hook added it after collection
            self._fail(complaint)
        return marker.marked_options(self._item)

    @cached_property
    def plan(self) -> marker.Plan:
        return marker.plan_for(self._item, self.marked)

    def party(self) -> RankFixture:
        return self._transfer.add_fixture("party", current_party, {})

    def parties(self) -> Parties:
        self._has_parties = True
        return _TrialParties(self)

    @contextmanager
    def setting_up(
        self, definition: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest
    ) -> Iterator[None]:
        """Around a fixture's set-up. One that needs a rank's fixture is put off until then."""
        __tracebackhide__ = True
        if definition.scope != "function":  # its value must not depend on which test came first
            names = definition.argname, getattr(request, "param_index", 0)
            with seeds.seeding_this_process(seeds.derive(self._settings.seed, *names)):
                yield
            return
        function = definition.func
        if inspect.ismethod(function) and isinstance(request.instance, type(function.__self__)):
            function = MethodType(function.__func__, request.instance)

        def put_off(**named: Any) -> RankFixture:
            return self._transfer.add_fixture(definition.argname, function, named)

        needs = map(request.getfixturevalue, definition.argnames)
        with pytest.MonkeyPatch.context() as patches:
            if any(isinstance(need, RankFixture) for need in needs):
                patches.setattr(definition, "func", put_off)
            yield

    @contextmanager
    def calling(self) -> Iterator[None]:
        __tracebackhide__ = True
        if self._item.cls is not None:
            from mpcpack.testing.plugin.controller.cases import take_over

            take_over(self._item, lambda: self.marked, self._run_case)
        yield
        if self._has_parties:
            self._check_cost()

    def _run_case(self, test: Callable[..., Any], given: dict[str, Any], pool: Pool) -> None:
        __tracebackhide__ = True
        self.plan = marker.plan_for(self._item, given)
        self.run_body(test, {}, pool)

    def run_if_for_ranks(self) -> bool:
        __tracebackhide__ = True
        item, fn = self._item, self._item.obj
        if self._config.getoption("trace", False):
            fn = getattr(fn, "__wrapped__", fn)  # pytest's wrapper would debug this process
        named = {
            name: item.funcargs[name]
            for name, parameter in inspect.signature(fn).parameters.items()
            if name in item.funcargs and parameter.default is parameter.empty
        }
        for_ranks = [name for name, value in named.items() if isinstance(value, RankFixture)]
        if for_ranks and any(isinstance(value, _TrialParties) for value in named.values()):
            self._fail(
                f"The fixture {for_ranks[0]!r} exists only in the ranks, and `parties` only in the "
                "test process. Ask for one or the other."
            )
        if self._has_parties and not for_ranks:
            return False
        self.run_body(fn, self._transfer.prepare(named))
        return True

    def run_body(
        self, fn: Callable[..., Any], named: dict[str, Any], own_pool: Pool | None = None
    ) -> None:
        """Runs a test's body on every rank, and raises whatever pytest should make of it."""
        __tracebackhide__ = True
        options = self.plan.options
        listener = Listener(self._item, options.world_size, in_test_process=False)
        harness = Harness(fn, named, self._orders(tracebacks.style_of(self._config)))
        error, results = None, []
        with self._pool(own_pool) as pool, self._transfer.with_rank_fixtures_on_self(fn):
            try:
                results = self._run(pool, harness, (), {}, listener).results
            except PartyError as caught:
                error = caught
            except Exception:
                if complaint := self._transfer.why_not_sent(fn, (), {}, options.world_size):
                    self._fail(complaint)
                raise
            failures = pool.failures
            if complaint := self._transfer.why_not_loaded(failures, pool, options):
                self._fail(complaint)
        self._verdict = judge(error, listener.endings, failures, options.world_size)
        if listener.quit_debugger:
            pytest.exit("Quitting debugger")
        if listener.opened_debugger:
            self._keep_debugger_closed()
        if self._verdict is not None:
            raise self._verdict.error
        for result in [each for each in results if each is not None][:1]:
            message = f"{self._item.nodeid} returned {result}. Did you mean to assert?"
            warnings.warn_explicit(pytest.PytestReturnNotNoneWarning(message), None, *self._place)
        self._check_cost()

    def run_job(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Outcome:
        """One call of the `parties` fixture's `run`."""
        __tracebackhide__ = True
        world_size = self.plan.options.world_size
        listener = Listener(self._item, world_size, in_test_process=True)
        with self._pool(None) as pool:
            try:
                return self._run(pool, Harness(fn, {}, self._orders(None)), args, kwargs, listener)
            except PartyError as error:
                if (cause := error.__cause__) is not None:
                    cause.__traceback__ = tracebacks.users_traceback(cause.__traceback__)
                raise error.with_traceback(None) from cause
            except TypeError as error:
                complaint = self._transfer.why_not_sent(fn, args, kwargs, world_size)
                raise TypeError(complaint or str(error)) from None

    def _run(
        self,
        pool: Pool,
        harness: Harness,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        listener: Listener,
    ) -> Outcome:
        __tracebackhide__ = True
        self._jobs += 1
        options = self.plan.options
        if options.seed is None:
            options = replace(options, seed=seeds.derive(self._seed, self._jobs))
        try:
            with leaving_marks_behind():
                outcome = pool.run(harness, args, kwargs, options, listener)
        finally:
            listener.add_sections()
        if not listener.endings:
            self._tab.add(outcome.cost, shape_of(options))
        return outcome

    @cached_property
    def _fresh_pool(self) -> Pool:
        self._cleanup.callback((pool := Pool()).close)
        return pool

    @contextmanager
    def _pool(self, own: Pool | None) -> Iterator[Pool]:
        __tracebackhide__ = True
        if self.plan.fresh:
            yield self._fresh_pool
        elif own is not None:
            yield own
        else:
            with pool_of(self._config).lend(shape_of(self.plan.options)) as pool:
                yield pool

    def _orders(self, style: tracebacks.Style | None) -> Orders:
        config, loggers = self._config, list(logging.root.manager.loggerDict.items())
        return Orders(
            fixtures=self._transfer.fixtures,
            patches=self._transfer.patches(),
            warning_filters=list(warnings.filters),
            log_levels={
                name: level for name, one in loggers if (level := getattr(one, "level", 0))
            },
            coverage=coverage_settings(config.invocation_params.dir),
            check_ranges=self._settings.check_ranges,
            verbosity=config.get_verbosity(pytest.Config.VERBOSITY_ASSERTIONS),
            place=self._place,
            style=style,
            trace=style is not None and config.getoption("trace", False),
        )

    def _keep_debugger_closed(self) -> None:
        """--pdb has had its turn in the rank. In this process it would show only the harness."""
        plugins = self._config.pluginmanager
        if (invoker := plugins.get_plugin("pdbinvoke")) is not None:
            plugins.unregister(invoker)
            self._cleanup.callback(plugins.register, invoker, "pdbinvoke")

    def _check_cost(self) -> None:
        __tracebackhide__ = True
        if complaint := self._tab.complaint(self.plan.limits):
            self._fail(complaint)

    def _fail(self, complaint: str) -> NoReturn:
        self._verdict = Verdict(pytest.fail.Exception(complaint, pytrace=False))
        raise self._verdict.error from None

    def amend(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        verdict, raised = self._verdict, call.excinfo
        if verdict is not None and raised is not None and raised.value is verdict.error:
            if verdict.place is not None:
                report.longrepr = (*verdict.place, f"Skipped: {verdict.error}")
            else:
                report.longrepr = verdict.longrepr or tracebacks.message_only(raised, self._place)
        if report.failed:
            add = getattr(report.longrepr, "addsection", lambda *both: report.sections.append(both))
            if call.when == "setup" and raised and "Crypten not initialized" in str(raised.value):
                add("hint", _FIXTURE_HINT)
            add("seed", self._how_to_replay())
        record = self._tab.record() if call.when == "call" else None
        report.mpc = {"test": self._tab.name, "cost": record}  # type: ignore[attr-defined]

    def _how_to_replay(self) -> str:
        advice = f"Replay with --mpc-seed={self._settings.seed}"
        if self._jobs and self.plan.options.seed is not None:
            return f"The test sets seed={self.plan.options.seed} for its ranks. {advice}"
        return advice

    def finish(self) -> None:
        self._cleanup.close()

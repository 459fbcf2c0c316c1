"""One MPC test, from its set-up to its report, in the test process."""

import copyreg
import inspect
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from types import MethodType
from typing import Any

import pytest

from mpcpack.errors import PartyError
from mpcpack.runtime import Parties, current_party
from mpcpack.runtime.crew import Crew, Outcome, shape_of
from mpcpack.runtime.options import Options
from mpcpack.runtime.shipping import ship_call
from mpcpack.testing.plugin import costs, marker, seeds
from mpcpack.testing.plugin.flags import SETTINGS
from mpcpack.testing.plugin.in_rank import Harness
from mpcpack.testing.plugin.listening import Listener
from mpcpack.testing.plugin.luggage import Luggage
from mpcpack.testing.plugin.measuring import coverage_settings
from mpcpack.testing.plugin.messages import Orders, RankFixture
from mpcpack.testing.plugin.pool import Pool
from mpcpack.testing.plugin.verdicts import Verdict, judge
from mpcpack.wire.cost import Cost

_POOL = pytest.StashKey[Pool]()
_RECORDED = pytest.StashKey[dict[str, costs.Record]]()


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
        self._luggage = Luggage(item)
        self._cleanup = ExitStack()
        self._has_parties = False
        self._jobs = 0
        self._costs: list[Cost] = []
        self._world_size = 0
        self._verdict: Verdict | None = None
        self._seed = seeds.derive(self._settings.seed, seeds.name_of(item))
        self._marked_seed: int | None = None
        self._fresh_crew: Crew | None = None
        seeds.seed_this_process(self._seed)

    @cached_property
    def marked(self) -> dict[str, Any]:
        if complaint := marker.complaint_about(self._item):  # a hook added it after collection
            pytest.fail(complaint, pytrace=False)
        return marker.marked_options(self._item)

    @cached_property
    def plan(self) -> marker.Plan:
        return marker.plan_for(self._item, self.marked)

    def party(self) -> RankFixture:
        return self._luggage.add_fixture("party", current_party, {})

    def parties(self) -> Parties:
        self._has_parties = True
        return _TrialParties(self)

    @contextmanager
    def setting_up(
        self, definition: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest
    ) -> Iterator[None]:
        """Around a fixture's set-up. One that needs a rank's fixture is put off until then."""
        if definition.scope != "function":  # its value must not depend on which test came first
            place = getattr(request, "param_index", 0)
            seeds.seed_this_process(seeds.derive(self._settings.seed, definition.argname, place))
            try:
                yield
            finally:
                seeds.seed_this_process(self._seed)
            return
        needs = [request.getfixturevalue(name) for name in definition.argnames]
        with pytest.MonkeyPatch.context() as patches:
            if any(isinstance(need, RankFixture) for need in needs):
                function = definition.func
                if inspect.ismethod(function) and isinstance(
                    request.instance, type(function.__self__)
                ):
                    function = MethodType(function.__func__, request.instance)

                def put_off(**named: Any) -> RankFixture:
                    return self._luggage.add_fixture(definition.argname, function, named)

                patches.setattr(definition, "func", put_off)
            yield

    @contextmanager
    def calling(self) -> Iterator[None]:
        __tracebackhide__ = True
        if hasattr(self._item.instance, "_run_on_ranks"):
            from mpcpack.testing.plugin.cases import take_over

            take_over(self._item, self)
        yield
        if self._has_parties:
            self._check_cost()

    def run_if_for_ranks(self) -> bool:
        __tracebackhide__ = True
        item, fn = self._item, self._item.obj
        if self._config.getoption("trace", False):
            fn = getattr(fn, "__wrapped__", fn)  # pytest's wrapper would debug this process
        wanted = inspect.signature(fn).parameters
        named = {name: item.funcargs[name] for name in wanted if name in item.funcargs}
        named = {
            name: value
            for name, value in named.items()
            if wanted[name].default is inspect.Parameter.empty
        }
        for_ranks = [name for name, value in named.items() if isinstance(value, RankFixture)]
        uses_parties = any(isinstance(value, Parties) for value in named.values())
        if for_ranks and uses_parties:
            pytest.fail(
                f"The fixture {for_ranks[0]!r} exists only in the ranks, and `parties` only in the "
                "test process. Ask for one or the other.",
                pytrace=False,
            )
        if self._has_parties and not for_ranks:
            return False
        self.run_body(fn, self._luggage.prepare(named), self.plan.options)
        return True

    def run_body(
        self,
        fn: Callable[..., Any],
        named: dict[str, Any],
        options: Options,
        crew: Crew | None = None,
    ) -> None:
        """Runs a test's body on every rank, and raises whatever pytest should make of it."""
        __tracebackhide__ = True
        listener = Listener(self._item, options.world_size, in_test_process=False)
        orders = self._orders(self._traceback_style())
        error, results = None, []
        with self._crew(options, crew) as lent:
            try:
                results = self._run(
                    lent, Harness(fn, named, orders), (), {}, options, listener
                ).results
            except PartyError as caught:
                error = caught
            except TypeError as caught:
                culprit = self._luggage.culprit(orders.patches, options.world_size)
                message = culprit or _why_not(fn, (), {}, options) or str(caught)
                raise pytest.fail.Exception(message, pytrace=False) from None
            self._verdict = judge(error, listener.endings, lent.failures, options.world_size)
        if listener.quit_debugger:
            pytest.exit("Quitting debugger")
        if listener.opened_debugger:
            self._keep_debugger_closed()
        if self._verdict is not None:
            raise self._verdict.error
        if (returned := next((each for each in results if each is not None), None)) is not None:
            message = f"{self._item.nodeid} returned {type(returned)!r}. Did you mean to assert?"
            warnings.warn(pytest.PytestReturnNotNoneWarning(message), stacklevel=1)
        self._check_cost()

    def run_job(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Outcome:
        """One call of the `parties` fixture's `run`."""
        __tracebackhide__ = True
        options, orders = self.plan.options, self._orders(None)
        listener = Listener(self._item, options.world_size, in_test_process=True)
        with self._crew(options, None) as crew:
            try:
                return self._run(crew, Harness(fn, {}, orders), args, kwargs, options, listener)
            except TypeError as error:
                culprit = self._luggage.culprit(orders.patches, options.world_size)
                raise TypeError(_why_not(fn, args, kwargs, options) or culprit or error) from None

    def _run(
        self,
        crew: Crew,
        harness: Harness,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        options: Options,
        listener: Listener,
    ) -> Outcome:
        __tracebackhide__ = True
        self._jobs += 1
        self._marked_seed, self._world_size = options.seed, options.world_size
        if options.seed is None:
            options = replace(options, seed=seeds.derive(self._seed, self._jobs))
        try:
            with _leaving_marks_behind():
                outcome = crew.run(harness, args, kwargs, options, listener)
        finally:
            listener.add_sections()
        if not listener.endings:
            self._costs.append(outcome.cost)
        return outcome

    @contextmanager
    def _crew(self, options: Options, own: Crew | None) -> Iterator[Crew]:
        if self.plan.fresh:
            if self._fresh_crew is None:
                self._fresh_crew = Crew()
                self._cleanup.callback(self._fresh_crew.close)
            yield self._fresh_crew
        elif own is not None:
            yield own
        else:
            if _POOL not in self._config.stash:
                self._config.stash[_POOL] = Pool(self._settings.max_idle)
                self._config.add_cleanup(self._config.stash[_POOL].close)
            with self._config.stash[_POOL].lend(shape_of(options)) as crew:
                yield crew

    def _orders(self, traceback: dict[str, Any] | None) -> Orders:
        config, loggers = self._config, list(logging.root.manager.loggerDict.items())
        return Orders(
            fixtures=self._luggage.fixtures,
            patches=self._luggage.patches(),
            warning_filters=list(warnings.filters),
            log_levels={
                name: level for name, each in loggers if (level := getattr(each, "level", 0))
            },
            coverage=coverage_settings(config.invocation_params.dir),
            check_ranges=self._settings.check_ranges,
            verbosity=config.get_verbosity(pytest.Config.VERBOSITY_ASSERTIONS),
            traceback=traceback,
            trace=traceback is not None and config.getoption("trace", False),
        )

    def _traceback_style(self) -> dict[str, Any]:
        config = self._config
        style, full = config.getoption("tbstyle", "auto"), config.getoption("fulltrace", False)
        return {
            "style": "long" if full or style == "auto" else style,
            "full": full,
            "shorten": style == "auto",
            "showlocals": config.getoption("showlocals", False),
            "truncate_locals": config.get_verbosity() <= 1,
            "abspath": os.path.realpath(".") != os.path.realpath(config.invocation_params.dir),
        }

    def _keep_debugger_closed(self) -> None:
        """--pdb has had its turn in the rank. In this process it would show only the harness."""
        plugins = self._config.pluginmanager
        if (invoker := plugins.get_plugin("pdbinvoke")) is not None:
            plugins.unregister(invoker)
            self._cleanup.callback(plugins.register, invoker, "pdbinvoke")

    @property
    def _name(self) -> str:
        """The node id, less the group that xdist may have appended."""
        nodeid, name = self._item.nodeid, self._item.name
        return nodeid[: nodeid.rindex(name) + len(name)] if name in nodeid else nodeid

    def _check_cost(self) -> None:
        __tracebackhide__ = True
        record = costs.record_of(self._costs, self._world_size)
        complaint = None
        if over := costs.excess(record, self.plan.limits, "the marker allows"):
            complaint = f"over budget: {over}"
        elif (path := self._settings.cost_compare) is not None:
            if _RECORDED not in self._config.stash:
                self._config.stash[_RECORDED] = costs.load(path)
            before = self._config.stash[_RECORDED].get(self._name, {})
            same_size = before.get("world_size") == self._world_size
            if same_size and (over := costs.excess(record, before, f"{path.name} has")):
                complaint = f"the cost grew: {over}\nTo accept that, run with --mpc-cost-save."
        if complaint is not None:
            costliest = max(self._costs, key=lambda cost: (cost.bytes, cost.rounds))
            pytest.fail(f"{complaint}\n\n{costliest}", pytrace=False)

    def amend(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        verdict = self._verdict
        if verdict is not None and call.excinfo and call.excinfo.value is verdict.error:
            if verdict.place is not None:
                report.longrepr = (*verdict.place, f"Skipped: {verdict.error}")
            elif verdict.picture is not None:
                report.longrepr = verdict.picture
            elif isinstance(verdict.error, PartyError):
                report.longrepr = self._without_traceback(call.excinfo)
        if report.failed:
            add = getattr(report.longrepr, "addsection", lambda *both: report.sections.append(both))
            add("seed", self._how_to_replay())
        measured = call.when == "call" and self._costs
        record = costs.record_of(self._costs, self._world_size) if measured else None
        report.mpc = {"test": self._name, "cost": record}  # type: ignore[attr-defined]

    def _without_traceback(self, excinfo: pytest.ExceptionInfo[BaseException]) -> Any:
        """A crash, timeout or desync. The message has the user's lines; the frames are ours."""
        picture = excinfo.getrepr(style="value", chain=False)
        picture.reprtraceback.reprentries[-1].lines = [
            f"E   {line}" for line in f"{excinfo.typename}: {excinfo.value}".splitlines()
        ]
        if (crash := picture.reprcrash) is not None:
            crash.path, crash.lineno = str(self._item.path), (self._item.location[1] or 0) + 1
            crash.message = f"{excinfo.typename}: {excinfo.value}"
        return picture

    def _how_to_replay(self) -> str:
        if self._marked_seed is not None:
            return f"The test sets seed={self._marked_seed} for its ranks."
        return f"Replay with --mpc-seed={self._settings.seed}"

    def finish(self) -> None:
        self._cleanup.close()


@contextmanager
def _leaving_marks_behind() -> Iterator[None]:
    """A function carries its marks, and they hold the parameters of all its tests."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setitem(copyreg.dispatch_table, pytest.Mark, lambda mark: (type(None), ()))  # type: ignore[attr-defined]
        yield


def _why_not(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], options: Options
) -> str | None:
    """The runtime's account of the part that cannot travel, without the harness around it."""
    try:
        with _leaving_marks_behind():
            ship_call(fn, args, kwargs, range(options.world_size), options.world_size)
    except TypeError as error:
        return str(error)
    return None

"""One MPC test, from its set-up to its report, in the test process."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from types import MethodType
from typing import Any

import pytest
import torch

from mpcpack.runtime import Parties
from mpcpack.runtime.processes.pool import Outcome
from mpcpack.testing.defaults import is_property_test, laid_over, running_with
from mpcpack.testing.plugin import marker, tracebacks
from mpcpack.testing.plugin.controller import examples, seeds
from mpcpack.testing.plugin.controller.fixture_transfer import FixtureTransfer
from mpcpack.testing.plugin.controller.jobs import Jobs
from mpcpack.testing.plugin.controller.patches import PatchRecord
from mpcpack.testing.plugin.controller.reports import Reports
from mpcpack.testing.plugin.controller.shared_fixtures import SharedFixture
from mpcpack.testing.plugin.flags import SETTINGS
from mpcpack.testing.plugin.messages import RankFixture

_STATELESS = ("_pytest.python", "mpcpack.testing.plugin")  # parameters, and `parties`


class _TrialParties(Parties):
    def __init__(self, jobs: Jobs, plan: marker.Plan) -> None:
        super().__init__()
        self._jobs, self._plan, self._options = jobs, plan, plan.options

    def __enter__(self) -> Parties:
        return self

    def _run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome:
        __tracebackhide__ = True
        return self._jobs.run_call(fn, args, kwargs, self._plan)


class Trial:
    def __init__(self, item: pytest.Function, patches: PatchRecord) -> None:
        self._item, self._patches = item, patches
        self._run_seed = item.config.stash[SETTINGS].seed
        self._seed = seeds.derive(self._run_seed, seeds.name_of(item))
        self._cleanup = ExitStack()
        self._cleanup.enter_context(seeds.seeding_this_process(self._seed))
        self._transfer = FixtureTransfer(item, patches, is_shared=False)
        self._reports = Reports(item, self._cleanup)
        self._jobs = Jobs(item, self._transfer, self._reports, self._seed)
        self._cleanup.callback(self._jobs.finish)
        self._has_parties = False
        self._made_for_this_test: list[str] = []
        # What `run_if_for_ranks` or unittest has found to run on the ranks, with its fixtures.
        self._body: tuple[Callable[..., Any], dict[str, Any]] | None = None

    @cached_property
    def _marked(self) -> dict[str, Any]:
        __tracebackhide__ = True
        if complaint := marker.complaint_about(self._item):  # a hook added it after collection
            self._reports.fail(complaint)
        return marker.marked_options(self._item)

    @cached_property
    def _plan(self) -> marker.Plan:
        return marker.plan_for(self._item, self._marked)

    def parties(self) -> Parties:
        self._has_parties = True
        return _TrialParties(self._jobs, self._plan)

    @contextmanager
    def setting_up(
        self, definition: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest
    ) -> Iterator[None]:
        """Around a fixture's set-up. One that needs a rank's fixture is put off until then."""
        __tracebackhide__ = True
        name, function = definition.argname, definition.func
        if inspect.ismethod(function) and isinstance(request.instance, type(function.__self__)):
            function = MethodType(function.__func__, request.instance)
        # The value of a wider fixture must not depend on which test came first.
        seed = seeds.derive(self._run_seed, name, getattr(request, "param_index", 0))

        def put_off(**named: Any) -> RankFixture:
            if definition.scope == "function":
                return self._transfer.add_fixture(name, function, named)
            transfer = FixtureTransfer(self._item, self._patches, is_shared=True)
            return SharedFixture(request, function, named, transfer, seed)

        needs = [request.getfixturevalue(need) for need in definition.argnames]
        with ExitStack() as around:
            if any(isinstance(need, RankFixture) for need in needs):
                patches = around.enter_context(pytest.MonkeyPatch.context())
                patches.setattr(definition, "func", put_off)
            elif definition.scope != "function":
                around.enter_context(seeds.seeding_this_process(seed))
            elif getattr(function, "__module__", "") not in _STATELESS:
                self._made_for_this_test.append(name)
            yield

    @contextmanager
    def calling(self) -> Iterator[None]:
        __tracebackhide__ = True
        item = self._item
        if item.cls is not None:
            from mpcpack.testing.plugin.controller.cases import take_over

            take_over(item, lambda: self._marked, self._run_case)
        with ExitStack() as around:
            around.callback(self._jobs.replace_failed_ranks)
            given = laid_over(item.config.stash[SETTINGS].defaults, self._marked)
            around.enter_context(running_with(given))
            if is_property_test(item.obj):
                asked = inspect.signature(item.obj).parameters if self._has_parties else ()
                stale = [name for name in self._made_for_this_test if name in asked]
                around.enter_context(
                    examples.each_example_through(self._example, item, self._seed, stale)
                )
            yield
        if self._has_parties:
            self._check_cost()

    def _run_case(self, test: Callable[..., Any], given: dict[str, Any]) -> None:
        __tracebackhide__ = True
        self._plan = marker.plan_for(self._item, given)
        self._jobs.owner = self._item.getparent(pytest.Class)
        if is_property_test(self._item.obj):
            self._body = test, {}
            self._item.obj()
        else:
            self._run_body(test, {})

    def run_if_for_ranks(self) -> bool:
        __tracebackhide__ = True
        item, fn = self._item, self._item.obj
        if item.config.getoption("trace", False):
            fn = getattr(fn, "__wrapped__", fn)  # pytest's wrapper would debug this process
        named = {
            name: item.funcargs[name]
            for name, parameter in inspect.signature(fn).parameters.items()
            if name in item.funcargs and parameter.default is parameter.empty
        }
        for_ranks = [name for name, value in named.items() if isinstance(value, RankFixture)]
        if for_ranks and any(isinstance(value, _TrialParties) for value in named.values()):
            self._reports.fail(
                f"The fixture {for_ranks[0]!r} exists only in the ranks, and `parties` only in the "
                "test process. Ask for one or the other."
            )
        if self._has_parties and not for_ranks:
            return False
        if is_property_test(fn):
            self._body = examples.bare(fn), self._transfer.prepare(named)
            self._patches.add_decorators(fn)
            fn(**named)
        else:
            self._run_body(fn, self._transfer.prepare(named))
        return True

    def _example(self, example: examples.ExampleRun, run_here: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        result = None
        try:
            with self._jobs.within(example):
                if self._body is None:
                    torch.default_generator.manual_seed(self._seed)  # Hypothesis seeds the others
                    result = run_here()
                    self._check_cost()
                else:
                    fn, named = self._body
                    drawn = example.arguments(is_method=isinstance(self._item.obj, MethodType))
                    self._transfer.drawn = drawn
                    self._run_body(fn, {**drawn, **named})
        finally:
            example.pass_on()
        example.check_deadline()
        return result

    def _run_body(self, fn: Callable[..., Any], named: dict[str, Any]) -> None:
        __tracebackhide__ = True
        results = self._jobs.run_body(fn, named, self._plan).results
        for result in [each for each in results if each is not None][:1]:
            message = f"{self._item.nodeid} returned {result}. Did you mean to assert?"
            place = tracebacks.start_of(self._item)
            warnings.warn_explicit(pytest.PytestReturnNotNoneWarning(message), None, *place)
        self._check_cost()

    def _check_cost(self) -> None:
        __tracebackhide__ = True
        if complaint := self._jobs.tab.complaint(self._plan.limits):
            self._reports.fail(complaint)

    def amend(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        self._reports.amend(report, call)
        tab = self._jobs.tab
        record = tab.record() if call.when == "call" else None
        report.mpc = {"test": tab.name, "cost": record}  # type: ignore[attr-defined]

    def finish(self) -> None:
        self._cleanup.close()

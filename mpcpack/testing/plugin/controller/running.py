"""One MPC test, from its set-up to its report, in the test process."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, reduce
from types import MethodType
from typing import Any

import pytest
import torch

from mpcpack.runtime.parties import Parties
from mpcpack.runtime.processes.pool import Outcome
from mpcpack.runtime.random_state import drawing_from
from mpcpack.testing.case import MultiProcessTestCase
from mpcpack.testing.defaults import derived_seed, is_property_test, laid_over, running_with
from mpcpack.testing.plugin import controller, tracebacks
from mpcpack.testing.plugin.controller import marker
from mpcpack.testing.plugin.controller.fixture_transfer import FixtureTransfer
from mpcpack.testing.plugin.controller.jobs import Jobs
from mpcpack.testing.plugin.controller.patches import PatchRecord
from mpcpack.testing.plugin.controller.shared_fixtures import SharedFixture
from mpcpack.testing.plugin.controller.verdicts import amend, fail
from mpcpack.testing.plugin.controller.warm_parties import pool_of
from mpcpack.testing.plugin.flags import SETTINGS
from mpcpack.testing.plugin.rank.fixtures import RankFixture

__tracebackhide__ = True
_STATELESS = ("_pytest.python", "mpcpack.testing.plugin")  # parameters, and `parties`


class _TrialParties(Parties):
    def __init__(self, jobs: Jobs, plan: marker.Plan) -> None:
        super().__init__()
        self._jobs, self._plan, self._options = jobs, plan, plan.options

    def __enter__(self) -> Parties:
        return self

    def _run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome:
        return self._jobs.run(fn, args, kwargs, self._plan, is_body=False)


class Trial:
    def __init__(self, item: pytest.Function, patches: PatchRecord) -> None:
        self._item, self._patches, self._settings = item, patches, item.config.stash[SETTINGS]
        # Unlike the node id, this name is the same from any root folder and under any scheduler.
        self._seed = derived_seed(self._settings.seed, f"{item.path.name}::{item.getmodpath()}")
        self.cleanup = ExitStack()
        self.cleanup.enter_context(drawing_from(self._seed))  # so that fixtures' data replays too
        self.cleanup.callback((pool := pool_of(item.config)).end_test)
        self._transfer = FixtureTransfer(item, patches, is_shared=False)
        self._jobs = Jobs(item, self._transfer, pool, self._seed)
        self._has_parties = False
        self._made_for_this_test: list[str] = []
        # What `run_if_for_ranks` or unittest has found to run on the ranks, with its fixtures.
        self._body: tuple[Callable[..., Any], dict[str, Any]] | None = None

    @cached_property
    def _options(self) -> dict[str, Any]:
        """The marker's, over those of a MultiProcessTestCase, over the flags."""
        if complaint := marker.complaint_about(self._item):  # a hook added it after collection
            fail(complaint)
        own = getattr(self._item.instance, "_mpc_options", {})
        return reduce(laid_over, [self._settings.defaults, own, marker.marked_options(self._item)])

    @cached_property
    def _plan(self) -> marker.Plan:
        return self._plan_for(self._options)

    def _plan_for(self, options: dict[str, Any]) -> marker.Plan:
        plan, rank = marker.plan_for(options), self._settings.inline_rank
        if rank is not None and (reason := marker.why_not_inline(rank, plan.options)):
            self._warn(pytest.PytestWarning(f"Rank {rank} of this test is not inline: {reason}."))
            return plan
        return plan._replace(inline_rank=rank)

    def _warn(self, warning: Warning) -> None:
        warnings.warn_explicit(warning, None, *tracebacks.start_of(self._item))

    def parties(self) -> Parties:
        self._has_parties = True
        return _TrialParties(self._jobs, self._plan)

    @contextmanager
    def setting_up(
        self, definition: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest
    ) -> Iterator[None]:
        """Around a fixture's set-up. One that needs a rank's fixture is put off until then."""
        name, function = definition.argname, definition.func
        if inspect.ismethod(function) and isinstance(request.instance, type(function.__self__)):
            function = MethodType(function.__func__, request.instance)
        # The value of a wider fixture must not depend on which test came first.
        seed = derived_seed(self._settings.seed, name, getattr(request, "param_index", 0))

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
                around.enter_context(drawing_from(seed))
            elif getattr(function, "__module__", "") not in _STATELESS:
                self._made_for_this_test.append(name)
            yield

    @contextmanager
    def calling(self) -> Iterator[None]:
        item = self._item
        if isinstance(case := item.instance, MultiProcessTestCase):
            case._mpc_options, case._mpc_run = self._options, self._run_case
        with ExitStack() as around:
            around.enter_context(running_with(self._options))
            if is_property_test(item.obj):
                asked = inspect.signature(item.obj).parameters if self._has_parties else ()
                stale = [name for name in self._made_for_this_test if name in asked]
                around.enter_context(
                    controller.examples.each_example_through(self._example, item, self._seed, stale)
                )
            yield
        if self._has_parties:
            self._check_cost()

    def _run_case(self, test: Callable[..., Any], given: dict[str, Any]) -> None:
        self._plan = self._plan_for(given)
        self._jobs.owner = self._item.getparent(pytest.Class)
        if is_property_test(self._item.obj):
            self._body = test, {}
            self._item.obj()
        else:
            self._run_body(test, {})

    def run_if_for_ranks(self) -> bool:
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
            fail(
                f"The fixture {for_ranks[0]!r} exists only in the ranks, and `parties` only in the "
                "test process. Ask for one or the other."
            )
        if self._has_parties and not for_ranks:
            return False
        if is_property_test(fn):
            self._body = controller.examples.bare(fn), self._transfer.prepare(named)
            self._patches.add_decorators(fn)
            fn(**named)
        else:
            self._run_body(fn, self._transfer.prepare(named))
        return True

    def _example(
        self, example: "controller.examples.ExampleRun", run_here: Callable[[], Any]
    ) -> Any:
        with self._jobs.within(example):
            if self._body is None:
                torch.default_generator.manual_seed(self._seed)  # Hypothesis seeds the others
                result = run_here()
                self._check_cost()
                return result
            fn, named = self._body
            self._transfer.drawn = example.arguments(isinstance(self._item.obj, MethodType))
            return self._run_body(fn, self._transfer.drawn | named)

    def _run_body(self, fn: Callable[..., Any], named: dict[str, Any]) -> None:
        with self._transfer.with_rank_fixtures_on_self(fn):
            results = self._jobs.run(fn, (), named, self._plan, is_body=True).results
        if result := next(filter(None, results), None):
            message = f"{self._item.nodeid} returned {result}. Did you mean to assert?"
            self._warn(pytest.PytestReturnNotNoneWarning(message))
        self._check_cost()

    def _check_cost(self) -> None:
        if complaint := self._jobs.tab.complaint(self._plan.limits):
            fail(complaint)

    def amend(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        plan = vars(self).get("_plan")
        amend(self._item, report, call, plan and plan.options.seed)
        tab = self._jobs.tab
        record = tab.record() if call.when == "call" else None
        report.mpc = {"test": tab.name, "cost": record}  # type: ignore[attr-defined]

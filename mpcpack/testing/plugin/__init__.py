"""The pytest plugin. This module only routes hooks; the machinery loads with the first MPC test.

In the test process (controller/), `running.Trial` takes a test's options from `marker` and its
fixtures from `fixture_transfer`. `jobs` sends a `Harness` to ranks from `warm_parties`. While the
body runs there (rank/), `relaying` talks to `listening`. `verdicts` then makes one outcome of the
ranks' endings.

PYTEST_DONT_REWRITE
"""

import os
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

from mpcpack.testing.defaults import running_with
from mpcpack.testing.plugin import _unrewritten, controller, flags, sniffing  # noqa: F401

if TYPE_CHECKING:
    from mpcpack.runtime.parties import Parties
    from mpcpack.testing.plugin.controller.running import Trial

_TRIAL = pytest.StashKey["Trial"]()  # in the config's stash, while an MPC test runs
_PATCHES = pytest.StashKey["controller.patches.PatchRecord"]()  # in a run that has MPC tests
_MARKER_HELP = (
    "mpc(world_size=2, engine=, provider=, config=, timeout=, seed=, transport=, checks=, "
    "network=, faults=, record=, fresh=False, check_overflow=, max_rounds=, max_bytes=): "
    "run the test on every rank. A list of values gives one test for each."
)


def pytest_addoption(parser: pytest.Parser) -> None:
    flags.add_to(parser)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if flags.value_of(early_config, "inline_rank") is not None:
        from mpcpack.runtime.processes import forking

        forking.away_from_debuggers = True
    sniffing.start_server_for_arguments(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER_HELP)
    config.stash[flags.SETTINGS] = settings = flags.read(config)
    wants_costs = settings.show_cost or settings.cost_save or settings.cost_compare
    if wants_costs and not hasattr(config, "workerinput"):
        config.pluginmanager.register(controller.summary.CostSummary(config, settings), "mpc-costs")


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    reports = terminalreporter.getreports("failed") + terminalreporter.getreports("error")
    if any(hasattr(report, "mpc") for report in reports):
        seed = config.stash[flags.SETTINGS].seed
        terminalreporter.write_line(f"mpc: replay this run with --mpc-seed={seed}")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["mpc_seed"] = node.config.stash[flags.SETTINGS].seed


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    workers = yield
    if os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS") or not sniffing.expects_mpc_tests(config):
        return workers
    return max(1, workers // flags.read(config).defaults.get("world_size", 2))


def pytest_collectstart(collector: pytest.Collector) -> None:
    if isinstance(collector, pytest.Module):
        sniffing.start_server_for_module(collector)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker("mpc"):
        controller.marker.expand_lists(metafunc)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    for item in (each for each in report.result if isinstance(each, pytest.Function)):
        if item.get_closest_marker("mpc") and (
            complaint := controller.marker.complaint_about(item)
        ):
            return pytest.CollectReport(report.nodeid, "failed", complaint, None)
    return report


def pytest_collection_finish(session: pytest.Session) -> None:
    # A fixture that patches may be set up for an ordinary test, long before the first MPC test.
    if any(map(_is_mpc_test, session.items)):
        _patches_of(session.config)


def _is_mpc_test(item: pytest.Item) -> bool:
    if not isinstance(item, pytest.Function):
        return False
    # A project may have fixtures of its own that are called party and parties.
    if {"_mpc_trial", "_mpc_rank"} & {*item.fixturenames} or item.get_closest_marker("mpc"):
        return True
    case = sys.modules.get("mpcpack.testing.case")
    return bool(case and item.cls and issubclass(item.cls, case.MultiProcessTestCase))


def _patches_of(config: pytest.Config) -> "controller.patches.PatchRecord":
    return config.stash.setdefault(_PATCHES, controller.patches.PatchRecord())


def _trial_of(item: pytest.Function) -> "Trial":
    if _TRIAL not in item.config.stash:
        item.config.stash[_TRIAL] = controller.running.Trial(item, _patches_of(item.config))
    return item.config.stash[_TRIAL]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: Any) -> Generator[None, None, None]:
    item.config.stash[flags.ITEM] = item
    if _is_mpc_test(item):
        _trial_of(item)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest
) -> Generator[None, object, object]:
    stash = request.config.stash
    with ExitStack() as around:
        if _PATCHES in stash:
            around.enter_context(stash[_PATCHES].recording(request))
        if trial := _trial_behind(request):
            around.enter_context(trial.setting_up(fixturedef, request))
        value = yield
    _trial_behind(request)
    return value


def _trial_behind(request: pytest.FixtureRequest) -> "Trial | None":
    """A fixture may ask for `party` as it runs, with `getfixturevalue`."""
    stash = request.config.stash
    if _TRIAL not in stash and "_mpc_rank" in request.fixturenames:
        return _trial_of(stash[flags.ITEM])
    return stash.get(_TRIAL, None)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    trial = pyfuncitem.config.stash.get(_TRIAL, None)
    return True if trial is not None and trial.run_if_for_ranks() else None


@pytest.hookimpl(wrapper=True, tryfirst=True)  # before Hypothesis reads a test's settings
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    trial, given = item.config.stash.get(_TRIAL, None), item.config.stash[flags.SETTINGS].defaults
    with running_with(given) if trial is None else trial.calling():
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if (trial := item.config.stash.get(_TRIAL, None)) is not None:
        trial.amend(report, call)
    elif call.excinfo is not None and "_mpc_verdict" in vars(call.excinfo.value):
        controller.verdicts.amend(item, report, call, None)  # a shared fixture's teardown
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    finally:
        if (trial := item.config.stash.get(_TRIAL, None)) is not None:
            del item.config.stash[_TRIAL]
            trial.cleanup.close()


@pytest.fixture
def _mpc_trial(request: pytest.FixtureRequest) -> "Trial":
    return _trial_of(request.node)


@pytest.fixture(scope="session")
def _mpc_rank() -> None:
    """Tells this plugin's `party` from a project's own."""


@pytest.fixture(scope="session")
def party(_mpc_rank: None) -> Any:
    """This rank's `mpcpack.Party`. A test or fixture that asks for it runs on every rank."""
    from mpcpack.runtime.identity import current_party
    from mpcpack.testing.plugin.rank.fixtures import RankFixture

    return RankFixture("party", current_party)


@pytest.fixture
def parties(_mpc_trial: "Trial") -> Iterator["Parties"]:
    """Warm `mpcpack.Parties` with the options of the mpc marker. The test runs in this process."""
    parties = _mpc_trial.parties()
    yield parties
    parties.close()

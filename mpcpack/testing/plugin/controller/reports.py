"""Puts what the ranks said of a failure in the place of what pytest saw in the test process."""

from contextlib import ExitStack
from typing import Any, NoReturn

import pytest

from mpcpack.testing.plugin import tracebacks
from mpcpack.testing.plugin.controller.verdicts import Verdict
from mpcpack.testing.plugin.flags import SETTINGS
from mpcpack.testing.plugin.messages import Subtest

_FIXTURE_HINT = (
    "This fixture ran in the test process, where CrypTen has no parties. "
    "Give it a `party` argument, and it runs in every rank."
)


class _Spelt(str):
    """The repr of a value that stayed in a rank."""

    __repr__ = str.__str__


def _verdict_of(error: BaseException) -> Verdict | None:
    return vars(error).get("_mpc_verdict")


class Reports:
    def __init__(self, item: pytest.Item, cleanup: ExitStack) -> None:
        self._config, self._place, self._cleanup = item.config, tracebacks.start_of(item), cleanup
        self.ranks_seed: int | None = None  # if the test has set one

    def note(self, verdict: Verdict) -> BaseException:
        """Returns the error to raise. It carries its verdict through Hypothesis and unittest."""
        notes = list(getattr(verdict.error, "__notes__", ()))
        vars(verdict.error).update(_mpc_verdict=verdict, _mpc_notes=len(notes))
        return verdict.error

    def fail(self, complaint: str) -> NoReturn:
        __tracebackhide__ = True
        raise self.note(Verdict(pytest.fail.Exception(complaint, pytrace=False))) from None

    def add_subtest(self, subtests: Any, subtest: Subtest, verdict: Verdict | None) -> None:
        parameters = {name: _Spelt(text) for name, text in subtest.parameters}
        with subtests.test(subtest.message, **parameters):
            if verdict is not None:
                raise self.note(verdict)

    def keep_debugger_closed(self) -> None:
        """--pdb has had its turn in the rank. In this process it would show only the harness."""
        plugins = self._config.pluginmanager
        if (invoker := plugins.get_plugin("pdbinvoke")) is not None:
            plugins.unregister(invoker)
            self._cleanup.callback(plugins.register, invoker, "pdbinvoke")

    def amend(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        raised = call.excinfo
        if raised is not None and (longrepr := self._longrepr(raised.value)) is not None:
            report.longrepr = longrepr
        if report.failed:
            add = getattr(report.longrepr, "addsection", lambda *both: report.sections.append(both))
            if call.when == "setup" and raised and "Crypten not initialized" in str(raised.value):
                add("hint", _FIXTURE_HINT)
            add("seed", self._how_to_replay())

    def _longrepr(self, error: BaseException) -> Any:
        if type(error) in (ExceptionGroup, BaseExceptionGroup) and not _verdict_of(error):
            return self._of_several(error)  # type: ignore[arg-type]
        if (verdict := _verdict_of(error)) is None:
            return None
        if verdict.place is not None:
            return (*verdict.place, f"Skipped: {error}")
        raised = pytest.ExceptionInfo.from_exception(error)
        longrepr = verdict.longrepr or tracebacks.message_only(raised, self._place)
        if added := getattr(error, "__notes__", [])[vars(error)["_mpc_notes"] :]:
            longrepr.addsection("example", "\n".join(added))
        return longrepr

    def _of_several(self, group: BaseExceptionGroup[BaseException]) -> Any:
        """Hypothesis raises a group when it has found distinct bugs."""
        first, *others = each = [self._longrepr(error) for error in group.exceptions]
        if not all(hasattr(longrepr, "addsection") for longrepr in each):
            return None
        for number, other in enumerate(others, 2):
            first.addsection(f"failure {number} of {len(each)}", str(other), "=")
        return first

    def _how_to_replay(self) -> str:
        advice = f"Replay with --mpc-seed={self._config.stash[SETTINGS].seed}"
        if self.ranks_seed is not None:
            return f"The test sets seed={self.ranks_seed} for its ranks. {advice}"
        return advice

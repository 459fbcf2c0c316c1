"""Hypothesis draws and shrinks in the test process, and each example runs on all ranks.

Its `inner_test` is meant to be replaced. It has no public way to change the settings, seed or
database key of a test that is already decorated.
"""

import inspect
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any

import cloudpickle
import hypothesis
import pytest
from hypothesis import HealthCheck, Phase, control, core, errors, settings, strategies

from mpcpack.testing.defaults import body_of, is_property_test
from mpcpack.testing.plugin.rank.examples import Data
from mpcpack.testing.plugin.rank.fixtures import RankFixture

__tracebackhide__ = True
_SETTINGS = "_hypothesis_internal_use_settings"
_DATA_IN_RANKS = RankFixture("data", Data)


class ExampleRun:
    """Passes on to Hypothesis what the ranks say during one example."""

    def __init__(self, call: inspect.BoundArguments, deadline: timedelta | None) -> None:
        self._context, self.deadline = control.current_build_context(), deadline
        self.is_final: bool = self._context.is_final
        self._call = call
        self._interruption: BaseException | None = None  # Hypothesis has given up on a draw
        self._data: Any = None
        self._drawn: list[bytes] = []
        self._notes: dict[int, list[str]] = {}
        self._seconds = Counter[int]()  # by rank

    def arguments(self, is_method: bool) -> dict[str, Any]:
        """The example's, by name, as the ranks are to get them."""
        parameters = self._call.signature.parameters
        named: dict[str, Any] = {}
        for name, value in list(self._call.arguments.items())[is_method:]:
            is_rest = parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            named.update(value if is_rest else {name: value})
        for name, value in named.items():
            if isinstance(value, strategies.DataObject):
                self._data, named[name] = value, _DATA_IN_RANKS
            elif type(value).__name__ == "ArtificialRandom":  # st.randoms(): it draws when used
                named[name] = random.Random(value.getrandbits(64))
        return named

    def note(self, rank: int, text: str) -> None:
        self._notes.setdefault(rank, []).append(text)

    def observe(self, rank: int, seconds: float, events: Any, targets: Any) -> None:
        """Rank 0 speaks for all where they differ."""
        self._seconds.update({rank: seconds})
        data = self._context.data
        for seen, own in ((data.events, events), (data.target_observations, targets)):
            seen.update(own if rank == 0 else own | seen)

    def draw(self, rank: int, number: int, strategy: Any, label: Any) -> bytes:
        """The example's nth value from `st.data()`, pickled, or nothing if it ends here."""
        if number == len(self._drawn):
            try:
                # An inline rank has the main thread.
                with control._current_build_context.with_value(self._context):
                    self._drawn.append(cloudpickle.dumps(self._data.draw(strategy, label=label)))
            except BaseException as error:
                self._interruption = error
                self._drawn.append(b"")
        return self._drawn[number]

    def pass_on(self) -> None:
        if self._interruption is not None:
            raise self._interruption from None
        for rank, notes in sorted(self._notes.items()):
            for text in notes:
                if len(self._notes) == 1 or any(text not in own for own in self._notes.values()):
                    hypothesis.note(f"[rank {rank}] {text}")
                elif rank == min(self._notes):
                    hypothesis.note(text)

    def check_deadline(self) -> None:
        """Counts the time in the ranks, and not what it took to start them."""
        taken = timedelta(seconds=max(self._seconds.values(), default=0))
        # As in Hypothesis: an example that is barely late would not fail again on replay.
        if self.deadline is not None and taken > self.deadline * (1 if self.is_final else 1.25):
            raise errors.DeadlineExceeded(taken, self.deadline)


@contextmanager
def each_example_through(
    run: Callable[[ExampleRun, Callable[[], Any]], Any],
    item: pytest.Function,
    seed: int,
    stale: list[str],
) -> Iterator[None]:
    """Has Hypothesis call `run` with each example, and a way to run that in this process.

    `stale` names the test's fixtures that would carry state from one example to the next.
    """
    test: Any = getattr(item.obj, "__func__", item.obj)
    body, given = body_of(test), getattr(test, _SETTINGS)
    # Hypothesis's own check would also object to those that every example gets anew.
    if stale and HealthCheck.function_scoped_fixture not in given.suppress_health_check:
        raise errors.FailedHealthCheck(
            f"The function-scoped fixture {stale[0]!r} is not reset between examples. Widen its "
            "scope, or add @settings(suppress_health_check=[HealthCheck.function_scoped_fixture])."
        )
    signature = inspect.signature(body)
    # Hypothesis's own 200 ms are for code that sends no messages.
    deadline = (
        None if given.deadline == settings.get_profile("default").deadline else given.deadline
    )

    @wraps(body)
    def each(*args: Any, **kwargs: Any) -> Any:
        example = ExampleRun(signature.bind_partial(*args, **kwargs), deadline)
        return run(example, partial(body, *args, **kwargs))

    ours = settings(
        given,
        deadline=None,
        # It would trace this process, where none of the test's lines run.
        phases=[phase for phase in given.phases if phase is not Phase.explain],
        suppress_health_check={
            *given.suppress_health_check,
            HealthCheck.function_scoped_fixture,
            HealthCheck.differing_executors,  # a list in the marker makes several instances
        },
    )
    if hasattr(item, "callspec"):
        vars(each)["_hypothesis_internal_add_digest"] = item.nodeid.encode()
    chosen = test._hypothesis_internal_use_seed, core.global_force_seed
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(test.hypothesis, "inner_test", each)
        while is_property_test(test):  # a decorator above @given has only copies of these
            patches.setattr(test, _SETTINGS, ours)
            if chosen == (None, None) and not given.derandomize:
                patches.setattr(test, "_hypothesis_internal_use_seed", seed)
            test = getattr(test, "__wrapped__", None)
        yield


def bare(test: Any) -> Any:
    """A Hypothesis test's body without its settings and examples, which a rank has no use for."""
    if isinstance(test, MethodType):
        return MethodType(bare(test.__func__), test.__self__)
    body: Any = body_of(test)
    if body.__code__.co_filename == __file__:
        body = body.__wrapped__
    copy = FunctionType(body.__code__, body.__globals__, None, body.__defaults__, body.__closure__)
    copy.__kwdefaults__, copy.__qualname__ = body.__kwdefaults__, body.__qualname__
    vars(copy).update((name, one) for name, one in vars(body).items() if "hypothesis" not in name)
    return copy

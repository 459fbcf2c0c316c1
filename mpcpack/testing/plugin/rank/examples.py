"""One example of a Hypothesis test in a rank. Whatever Hypothesis must know goes to its process."""

import itertools
import pickle
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mpcpack.testing.plugin.rank.relaying import tell


@contextmanager
def running(imports_hypothesis: bool, is_timed: bool) -> Iterator[None]:
    """Makes `assume`, `note`, `event` and `target` work."""
    events, targets = {}, {}
    with ExitStack() as stack:
        # The import takes as long as a hundred examples, so a test that needs none is spared it.
        if imports_hypothesis or "hypothesis" in sys.modules:
            # Hypothesis has no public way to be inside an example that it did not begin.
            from hypothesis.control import BuildContext
            from hypothesis.internal.conjecture.data import ConjectureData
            from hypothesis.reporting import with_reporter

            data = ConjectureData.for_choices([])
            events, targets = data.events, data.target_observations
            stack.enter_context(BuildContext(data, is_final=True, wrapped_test=running))
            stack.enter_context(with_reporter(lambda text: tell("for_example", "note", str(text))))
        started = time.perf_counter()
        try:
            yield
        finally:
            if is_timed or events or targets:
                tell("for_example", "observe", time.perf_counter() - started, dict(events), targets)


class Data:
    """What `st.data()` gives. The first rank to ask for a value has it drawn for all."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def __repr__(self) -> str:
        return "data(...)"

    def draw(self, strategy: Any, label: Any = None) -> Any:
        from hypothesis import reject

        pickled = tell("for_example", "draw", next(self._numbers), strategy, label, waits=True)
        if pickled is None:
            raise TypeError(f"{strategy!r} cannot travel to the test process, which draws.")
        return pickle.loads(pickled) if pickled else reject()

import pytest

from mpcpack.runtime.processes.supervisor import Supervisor


@pytest.fixture
def time_is_up(monkeypatch):
    """Makes a job's timeout pass once its ranks are in place, however slow the machine is."""
    check = Supervisor._check

    def when(in_place=lambda: True, *, rank_0_waits=True):
        def checking(supervisor, *args):
            own = supervisor._progress.get(0)
            if (not rank_0_waits or (own and own.waiting)) and in_place():
                supervisor._deadline = 0
            check(supervisor, *args)

        monkeypatch.setattr(Supervisor, "_check", checking)

    return when

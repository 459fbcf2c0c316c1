"""Hypothesis on ranks."""

import re

import pytest

PRELUDE = """
        from hypothesis import HealthCheck, assume, event, example, given, note, settings, target
        from hypothesis import strategies as st
        from hypothesis.database import DirectoryBasedExampleDatabase
        few = settings(max_examples=12, database=None, derandomize=False)
        many = settings(few, max_examples=100)

        def log(name, value):
            with open(name + os.environ.get("RANK", ""), "a") as file:
                print(value, file=file)
"""


@pytest.fixture
def check(write, run):
    def check(source, *arguments):
        write(PRELUDE + source)
        return run("-p", "hypothesispytest", *arguments)

    return check


def lines(path):
    return path.read_text().splitlines()


def test_every_example_runs_on_all_ranks_with_fresh_fixtures(pytester, check):
    result = check(
        """
        from mpcpack.testing import MultiProcessTestCase

        @pytest.fixture
        def seen(party):
            return []

        @few
        @example(x=12345)
        @given(x=st.integers(-100, 100))
        def test_marked(party, seen, x):
            assume(x != 0)
            event("odd" if x % 2 else "even")
            target(float(x))
            seen.append(x)
            assert seen == [x] and crypten.cryptensor([x]).get_plain_text().item() == x
            log("marked", x)

        @pytest.mark.mpc(world_size=[1, 2])
        class TestMethods:
            @few
            @given(st.data())
            def test_draws(self, data):
                size = data.draw(st.integers(1, 3))
                values = data.draw(st.lists(st.integers(0, 9), min_size=size, max_size=size))
                assert crypten.cryptensor(values).get_plain_text().tolist() == values

        class TestUnit(MultiProcessTestCase):
            @few
            @given(st.integers())
            def test_it(self, x):
                log("unit", x)

        @few
        @given(st.integers(0, 9))
        def test_parties(parties, x):
            assert parties.run(lambda: x) == [x, x]

        @many
        @given(st.integers(0, 7))
        def test_shrinks(party, x):
            assert party.rank == 0 or x < 5

        @few
        @given(st.none())
        def test_stale(parties, tmp_path, x): pass

        @settings(few, deadline=50)
        @given(st.none())
        def test_late(party, x):
            time.sleep(0.1)

        @few
        @given(st.none())
        def test_slow_by_default(party, x):
            time.sleep(0.3)
    """,
        "--hypothesis-show-statistics",
    )
    result.assert_outcomes(passed=6, failed=3, warnings=0)
    assert "or 5 < 5" in result.reports["test_shrinks"].longreprtext
    assert "'tmp_path' is not reset" in result.reports["test_stale"].longreprtext
    assert "DeadlineExceeded" in result.reports["test_late"].longreprtext
    for name, count in (("marked", 13), ("unit", 12)):
        seen = lines(pytester.path / f"{name}0")
        assert seen == lines(pytester.path / f"{name}1") and len(seen) == count
    assert lines(pytester.path / "marked0")[0] == "12345"
    result.stdout.fnmatch_lines(["*%, odd", "*Highest target score*"])


@pytest.mark.slow
def test_decorators_above_given_and_values_that_are_tied_to_hypothesis(pytester, check):
    pytester.makepyfile(library="LIMIT = 1")
    result = check("""
        from unittest import mock
        import library

        @mock.patch("library.LIMIT", 2)
        @settings(few, max_examples=2)
        @given(generator=st.randoms())
        def test_patched(party, generator):
            time.sleep(0.3)
            assert library.LIMIT == 2
            log("drawn", generator.random())

        @few
        @given(callback=st.functions())
        def test_tied(party, callback): pass
    """)
    result.assert_outcomes(passed=1, failed=1)
    assert lines(pytester.path / "drawn0") == lines(pytester.path / "drawn1")
    assert "drew for 'callback' cannot travel" in result.reports["test_tied"].longreprtext


@pytest.mark.slow
def test_a_failure_a_crash_and_a_desync_shrink(check):
    reports = check("""
        @many
        @given(st.integers(0, 1000))
        def test_one_rank(party, x):
            note(f"doubled {2 * x}")
            note(f"on {party.rank}")
            print("printed", x)
            assert party.rank == 0 or x < 37

        @many
        @given(st.integers(0, 7))
        def test_crash(party, x):
            if party.rank == 1 and x >= 5:
                os._exit(9)

        @many
        @given(st.integers(0, 7))
        def test_desync(party, x):
            crypten.cryptensor(torch.ones(1 + party.rank * (x >= 5))).get_plain_text()

        @settings(many, derandomize=True)  # Hypothesis looks only briefly for a second bug
        @given(st.integers(-50, 50))
        def test_two_bugs(party, x):
            assert x < 10
            assert x > -20

        @pytest.mark.mpc(max_bytes=64)
        @settings(many)
        @given(st.integers(1, 9))
        def test_budget(x):
            crypten.cryptensor(torch.ones(x)).get_plain_text()
    """).reports
    text = reports["test_one_rank"].longreprtext
    for part in ("37 < 37", "failed on rank 1", "x=37,", "\ndoubled 74", "[rank 1] on 1", "-seed="):
        assert part in text
    assert reports["test_one_rank"].capstdout == "printed 37\n" * 2
    for test, parts in {
        "test_crash": ["rank 1 exited with code 9", "x=5,"],
        "test_desync": ["DesyncError", "x=5,"],
        "test_two_bugs": ["assert 10 < 10", "x=10,", "assert -20 > -20", "x=-20,"],
        "test_budget": ["80 bytes where the marker allows 64", "x=5,"],
    }.items():
        assert [part for part in parts if part not in reports[test].longreprtext] == []


@pytest.mark.slow
def test_the_seed_replays_the_examples_and_the_database_keeps_a_failure(pytester, check):
    source = """
        @settings(few, database=DirectoryBasedExampleDatabase("examples"))
        @given(st.integers(0, 10**9))
        def test_it(party, x):
            log("seen", (x, crypten.cryptensor([1.0]).share.item()))
            assert x < int(os.environ.get("LIMIT", 10**10))
    """

    def seen(*arguments):
        result = check(source, *arguments)
        found = lines(pytester.path / "seen1")
        (pytester.path / "seen1").unlink()
        return found, result

    first, again, other = (seen(f"--mpc-seed={seed}")[0] for seed in (1, 1, 2))
    assert first == again and {*first}.isdisjoint(other)

    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("LIMIT", "3")
        found, result = seen()
        seed = re.search(r"--mpc-seed=\d+", result.stdout.str())[0]
        assert seen(seed)[0][0] == found[-1] and found[-1].startswith("(3,")

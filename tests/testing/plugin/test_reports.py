import re
from xml.etree import ElementTree

import pytest


def test_a_failure_shows_the_rewritten_assertion_once_and_no_harness(pytester, write, run):
    pytester.makeconftest("""
        def pytest_assertrepr_compare(left):
            if left == "special":
                return ["explained by the hook"]
    """)
    write("""
        @pytest.mark.mpc(world_size=3)
        def test_alike(party):
            hidden = "a local"
            assert [1, 2] == [1, 3]

        def test_one(party):
            assert party.rank == 0
            crypten.comm.get().barrier()

        def test_unlike(party):
            if party.rank == 0:
                raise ValueError("first")
            assert "special" == "other"

        def test_parties(parties):
            parties.run(lambda: 1 / 0)
    """)
    result = run("--showlocals")
    result.assert_outcomes(failed=4)
    alike, one, unlike, parties = (report.longreprtext for report in result.reports.values())
    assert alike.count(">       assert [1, 2] == [1, 3]") == 1
    for part in (
        "At index 1 diff: 2 != 3",
        "test_it.py:8: Assert",
        "ranks 0, 1 and 2",
        "'a local'",
    ):
        assert part in alike
    assert "assert 1 == 0" in one and "failed on rank 1" in one and "rank 0" not in one
    assert "ValueError: first" in unlike and "explained by the hook" in unlike
    assert "rank 0 raised ZeroDivisionError" in parties
    assert not re.search(r"mpcpack/\w+/|contextlib", alike + one + unlike + parties)


def test_output_logs_and_warnings_are_reported_by_rank(write, run):
    write("""
        def test_it(party):
            print("out", party.rank)
            os.write(2, b"err %d\\n" % party.rank)
            logging.getLogger("mine").warning("log %d", party.rank)
            warnings.warn("on both")
            if party.rank == 1:
                warnings.warn("on one", DeprecationWarning)
    """)
    result = run()
    result.assert_outcomes(passed=1, warnings=2)
    result.stdout.fnmatch_lines_random(["*test_it.py:8: UserWarning: on both", "*Warning: on one"])
    sections = dict(result.reports["test_it"].sections)
    assert len(sections) == 6
    for rank in (0, 1):
        assert sections[f"Captured stdout rank {rank} call"] == f"out {rank}\n"
        assert sections[f"Captured stderr rank {rank} call"] == f"err {rank}\n"
        assert sections[f"Captured log rank {rank} call"].endswith(f"test_it.py:7 log {rank}\n")

    strict = run("-Werror::DeprecationWarning", "--log-cli-level=WARNING")
    strict.assert_outcomes(failed=1)
    strict.stdout.fnmatch_lines(["WARNING*[[]rank 1[]] log 1", "E*DeprecationWarning: on one"])


def test_without_capture_output_arrives_while_the_test_runs(pytester, write, run):
    pytester.makeconftest("""
        import sys, pytest

        @pytest.fixture
        def watched():
            original = sys.stdout
            with open("seen", "w") as sys.stdout:
                yield
            sys.stdout = original
    """)
    write("""
        from pathlib import Path

        @pytest.mark.mpc(timeout=60)
        def test_it(party, watched):
            print("early")
            while f"[rank {party.rank}] early" not in Path("seen").read_text():
                time.sleep(0.01)
    """)
    run("-s").assert_outcomes(passed=1)


def test_skip_xfail_raises_and_warns_work_and_never_hide_a_failure(write, run):
    write("""
        pytestmark = pytest.mark.mpc

        def test_skip_on_one(party):
            if party.rank == 1:
                pytest.skip("not today")
            crypten.comm.get().barrier()

        def test_xfail_call():
            pytest.xfail("known")

        @pytest.mark.xfail(raises=KeyError, strict=True)
        def test_xfail_mark():
            {}["missing"]

        def test_raises_and_warns():
            with pytest.raises(ZeroDivisionError), pytest.warns(UserWarning, match="mind"):
                warnings.warn("mind")
                1 / 0

        def test_raises_on_one_only(party):
            with pytest.raises(ZeroDivisionError):
                1 / party.rank

        @pytest.mark.parametrize("leave", [pytest.skip, pytest.xfail], ids=["skip", "xfail"])
        def test_late_failure(party, leave):
            if party.rank == 0:
                leave("early")
            time.sleep(0.6)
            assert False

        @pytest.mark.xfail(raises=KeyError)
        def test_other_error_on_one(party):
            raise (KeyError, ValueError)[party.rank]

        @pytest.fixture
        def bad_teardown(party):
            yield
            assert party.rank == 0

        def test_teardown(bad_teardown):
            pass

        @pytest.mark.parametrize("leave", [sys.exit, os._exit], ids=["sys", "os"])
        def test_exit_zero(party, leave):
            if party.rank == 1:
                leave(0)
    """)
    result = run("-rs")
    result.assert_outcomes(passed=1, skipped=1, xfailed=2, failed=7)
    assert result.outcomes["test_raises_and_warns"] == "passed"
    assert "DID NOT RAISE" in result.reports["test_raises_on_one_only"].longreprtext
    result.stdout.fnmatch_lines(["SKIPPED [[]1[]] test_it.py:9: not today"])


def test_last_failed_exitfirst_and_junit_treat_it_as_any_test(pytester, write, run):
    write("""
        def test_good(party, record_property):
            record_property("size", party.world_size)

        def test_bad(party):
            print("said by", party.rank)
            assert party.rank == 0

        def test_later(party):
            pass
    """)
    run("-x", "--junitxml=out.xml", "-ojunit_logging=all", "-ojunit_family=xunit1").assert_outcomes(
        passed=1, failed=1
    )
    good, bad = ElementTree.parse(pytester.path / "out.xml").iter("testcase")
    assert [each.attrib for each in good.iter("property")] == [{"name": "size", "value": "2"}]
    assert "assert 1 == 0" in bad.find("failure").get("message")
    assert "--mpc-seed=" in bad.find("failure").text
    assert "said by 1" in bad.find("system-out").text
    assert run("--lf").outcomes == {"test_bad": "failed"}


def test_the_printed_seed_replays_shares_and_fixtures_in_any_order(write, run):
    write("""
        import random

        @pytest.fixture(scope="module")
        def shared():
            return torch.rand(1)

        @pytest.fixture
        def own():
            return torch.rand(1), random.random()

        @pytest.mark.parametrize("trial", range(2))
        def test_it(party, shared, own, trial):
            x = crypten.cryptensor(torch.rand(2))
            print(shared, own, (x * x).share)
            assert trial == 0
    """)
    first = run()
    printed = {name: report.capstdout for name, report in first.reports.items()}
    assert printed["test_it[0]"] != printed["test_it[1]"]
    flag = re.search(r"--mpc-seed=\d+", first.reports["test_it[1]"].longreprtext)[0]
    assert run(flag, "-k", "1").reports["test_it[1]"].capstdout == printed["test_it[1]"]
    assert run("-k", "0").reports["test_it[0]"].capstdout != printed["test_it[0]"]


def test_a_marked_seed_gives_the_shares_of_a_launch_with_that_seed(write, run):
    write("""
        import mpcpack

        @pytest.mark.mpc(seed=7)
        def test_marked(parties):
            share = lambda: crypten.cryptensor(torch.ones(2)).share.tolist()
            assert parties.run(share) == mpcpack.launch(share, seed=7)

        def test_unmarked(parties):
            share = lambda: crypten.cryptensor(torch.ones(2)).share.tolist()
            assert parties.run(share) != parties.run(share)
    """)
    run().assert_outcomes(passed=2)


@pytest.mark.parametrize("style", ["short", "line", "native", "no"])
def test_every_traceback_style_names_the_failure_and_the_seed(write, run, style):
    write("def test_it(party):\n    assert party.rank == 0")
    result = run(f"--tb={style}", "--mpc-seed=5")
    result.stdout.fnmatch_lines(["*--mpc-seed=5", "FAILED test_it.py::test_it - *assert 1 == 0"])


def test_a_test_that_returns_a_share_is_warned_about_as_any_other(write, run):
    write("def test_it(party):\n    return crypten.cryptensor([1.0]) == 2")
    result = run()
    result.assert_outcomes(passed=1, warnings=1)
    result.stdout.fnmatch_lines(["*ReturnNotNoneWarning*MPCTensor*"])


def test_range_checks_apply_to_an_unchanged_suite(write, run):
    write("""
        @pytest.mark.mpc(engine="crypten")
        @pytest.mark.parametrize("value", [2.0, 500.0])
        def test_it(value):
            crypten.cryptensor(torch.tensor([value])).reciprocal()
    """)
    run().assert_outcomes(passed=2)
    result = run("--mpc-check-ranges")
    assert result.outcomes == {"test_it[2.0]": "passed", "test_it[500.0]": "failed"}
    text = result.reports["test_it[500.0]"].longreprtext
    assert "reciprocal" in text and "test_it.py:8" in text and "contextlib" not in text


def test_exceptions_that_a_rank_cannot_catch_are_warnings(write, run):
    write("""
        import threading

        class Broken:
            def __del__(self):
                raise KeyError("in a finalizer")

        def test_finalizer(party):
            Broken()

        @pytest.mark.filterwarnings("error")
        def test_thread(party):
            thread = threading.Thread(target=lambda: 1 / (1 - party.rank))
            thread.start()
            thread.join()
    """)
    result = run()
    assert result.outcomes == {"test_finalizer": "passed", "test_thread": "failed"}
    result.stdout.fnmatch_lines(
        ["*ZeroDivisionError*", "*failed on rank 1*", "*PytestUnraisableExceptionWarning*"]
    )

"""What only a session in a process of its own can show."""

import json
import re
import sys

import psutil
import pytest

PYTEST = (sys.executable, "-m", "pytest")


@pytest.fixture(autouse=True)
def outside_any_worker(monkeypatch):
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_AUTO_NUM_WORKERS"):
        monkeypatch.delenv(name, raising=False)


def test_unused_it_loads_no_machinery_and_starts_no_process(pytester, write):
    write("""
        import psutil

        def test_it(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("mpc")
            assert not {"torch", "crypten", "mpcpack.runtime"} & sys.modules.keys()
            assert not psutil.Process().children()
    """)
    pytester.runpytest_subprocess(timeout=120).assert_outcomes(passed=1)


def test_a_raise_a_segfault_and_a_hang_cost_only_themselves(pytester, monkeypatch, write):
    monkeypatch.setenv("SESSION", str(pytester.path))
    pytester.makeconftest("import psutil\nassert psutil.Process().children(), 'no early server'")
    write("""
        import ctypes
        pytestmark = pytest.mark.mpc

        def test_before(): pass

        def test_raise(party):
            1 / (party.rank - 1)

        def test_between(): pass

        def test_segfault(party):
            if party.rank == 1:
                print("last words")
                ctypes.string_at(0)

        @pytest.mark.mpc(timeout=1)
        def test_hang():
            time.sleep(1000)

        def test_after(): pass
    """)
    result = pytester.runpytest_subprocess(timeout=300)
    result.assert_outcomes(passed=3, failed=3)
    result.stdout.fnmatch_lines(
        [
            "E*ZeroDivisionError*",
            "E*rank 1 was killed by SIGSEGV*",
            "E*ctypes.string_at(0)",
            "last words",
            "E*PartyTimeout: the parties did not finish within 1 s",
        ]
    )
    assert re.findall(r"FAILED \S+::(\w+)", result.stdout.str()) == [
        "test_raise",
        "test_segfault",
        "test_hang",
    ]
    left = [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("SESSION") == str(pytester.path)
    ]
    assert not left


def test_debuggers_open_in_the_rank_and_stop_the_clock(pytester, write):
    write("""
        @pytest.mark.mpc(timeout=3)
        def test_breakpoint(party):
            word = "before"
            if party.rank == 1:
                breakpoint()
            assert party.rank == 0 or os.environ["TYPED"] == "yes"

        def test_post_mortem(party):
            secret = 41 + party.rank
            if party.rank == 1:
                pytest.fail("look here")

        def test_quit(party):
            assert False

        def test_not_reached(): pass
    """)
    typed = ["p word * 2", "!time.sleep(3.2); os.environ['TYPED'] = 'yes'", "c"]
    typed += ["p secret * 100", "c", "q"]
    result = pytester.run(*PYTEST, "--pdb", stdin="\n".join([*typed, ""]).encode(), timeout=300)
    result.stdout.fnmatch_lines(
        [
            "*(Pdb rank 1) 'beforebefore'",
            "*entering PDB on rank 1*",
            '-> pytest.fail("look here")',
            "(Pdb rank 1) 4200",
            "*Quitting debugger*",
        ]
    )
    result.assert_outcomes(passed=1, failed=1)
    assert "(Pdb) " not in result.stdout.str()


def test_trace_stops_rank_0_at_the_first_line(monkeypatch, write, run):
    write("def test_it(party):\n    first = 1")
    typed = iter(["p party.rank + 700", "c"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    result = run("--trace", "-s")
    result.stdout.fnmatch_lines(["-> first = 1", "700", "*1 passed*"])


def test_under_xdist_costs_coverage_and_the_seed_all_come_home(pytester, write, run):
    pytester.makepyfile(
        protocol="""
        def step(rank):
            if rank == 1:
                return "only rank 1"
            if rank == 5:
                return "nobody"
        """
    )
    write("""
        from protocol import step

        @pytest.mark.mpc(world_size=[2, 3])
        def test_it(party, monkeypatch, tmp_path):
            from crypten import cryptensor
            monkeypatch.chdir(tmp_path)
            step(party.rank)
            cryptensor([1.0]).get_plain_text()

        def test_fails(party):
            from crypten import rand
            print(rand(1).share)
            assert party.rank == 0
    """)
    options = ["-n2", "--mpc-cost", "--cov=protocol", "--cov-branch", "--cov-report=json"]
    result = pytester.runpytest_subprocess(*options, timeout=300)
    result.assert_outcomes(passed=2, failed=1, warnings=0)
    result.stdout.fnmatch_lines([">*assert party.rank == 0", "* 1 * 16  test_it.py::*2parties*"])
    measured = json.loads((pytester.path / "coverage.json").read_text())["files"]["protocol.py"]
    assert (measured["executed_lines"], measured["missing_lines"]) == ([1, 2, 3, 4], [5])

    flag = re.search(r"replay this run with (\S+)", result.stdout.str())[1]
    share = dict(run(flag, "-k", "fails").reports["test_fails"].sections)
    assert share["Captured stdout rank 1 call"] in result.stdout.str()


@pytest.mark.parametrize(
    ("source", "arguments", "workers"),
    [
        ("def test_it(): pass", [], 12),
        ("@pytest.mark.mpc\ndef test_it(): pass", [], 6),
        ("@pytest.mark.mpc\ndef test_it(): pass", ["--mpc-world-size=5"], 2),
    ],
    ids=["no-mpc", "two-ranks", "five-ranks"],
)
def test_n_auto_leaves_a_core_for_each_rank(pytester, write, source, arguments, workers):
    class TwelveCores:
        def pytest_xdist_auto_num_workers(self):
            return 12

    write(source)
    config = pytester.parseconfig(*arguments)
    config.pluginmanager.register(TwelveCores())
    assert config.hook.pytest_xdist_auto_num_workers(config=config) == workers


@pytest.mark.slow
def test_200_tests_pass_20_times_in_a_row_on_four_workers(pytester, write):
    write("""
        @pytest.mark.mpc
        @pytest.mark.parametrize("value", range(200))
        def test_square(value):
            from crypten import cryptensor
            x = cryptensor([value / 8])
            assert (x * x).get_plain_text().item() == pytest.approx(value**2 / 64, abs=0.01)
    """)
    for _ in range(20):
        pytester.runpytest_subprocess("-n4", "-q", timeout=900).assert_outcomes(passed=200)


@pytest.mark.slow
@pytest.mark.parametrize("inline", [[], ["--mpc-inline-rank=0"]], ids=["apart", "inline"])
def test_under_xdist_examples_shared_fixtures_and_subtests_come_home(pytester, write, inline):
    pytester.makepyfile(library="LIMIT = 1")
    write("""
        from unittest import mock
        from hypothesis import given, settings, strategies as st
        import library

        @pytest.fixture(scope="session", autouse=True)
        def patched():
            with mock.patch("library.LIMIT", 5):
                yield

        @pytest.fixture(scope="session")
        def kept(party):
            name = f"log-{os.environ['PYTEST_XDIST_WORKER']}-{party.rank}"
            with open(name, "a", buffering=1) as log:
                log.write("+")
                yield crypten.cryptensor([300.0])
                log.write("-")

        @pytest.mark.parametrize("again", range(4))
        def test_passes(kept, again):
            assert kept.get_plain_text().item() == 300 and library.LIMIT == 5

        @settings(database=None)
        @given(st.integers(0, 99))
        def test_shrinks(party, kept, x):
            assert party.rank == 0 or x < library.LIMIT

        def test_parts(kept, subtests):
            with subtests.test("half"):
                assert (kept / 2 / kept).get_plain_text().item() > 1
    """)
    result = pytester.runpytest_subprocess("-n2", "--mpc-seed=1", *inline, timeout=600)
    result.assert_outcomes(passed=4, failed=3)
    for text in ("or 5 < 5", "x=5,", "failed on rank 1", "[half]"):
        assert text in result.stdout.str()
    logs = [path.read_text() for path in pytester.path.glob("log-*")]
    assert len(logs) == 4 and all(re.fullmatch(r"(\+-)+", log) for log in logs)

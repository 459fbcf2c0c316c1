"""Opening n values takes one round, in which each of two parties sends the other 8n bytes."""

import json
import shutil
from pathlib import Path

import pytest

GOLDEN = Path(__file__).parent / "golden" / "costs-v1.json"
CRYPTENS = "--mpc-engine=crypten"
SUITE = """
    def reveal(size):
        crypten.cryptensor(torch.ones(size)).get_plain_text()

    @pytest.mark.mpc
    def test_opens():
        reveal(int(os.environ.get("SIZE", 3)))

    def test_two_jobs(parties):
        parties.run(reveal, 1)
        parties.run(reveal, 1)
"""


def test_the_marker_limits_the_body_but_not_the_fixtures(write, run):
    write("""
        @pytest.fixture
        def x(party):
            secret = crypten.cryptensor(torch.ones(3))
            return secret * secret

        @pytest.mark.mpc(max_rounds=[0, 1], max_bytes=[47, 48])
        def test_it(x):
            x.get_plain_text()

        @pytest.mark.mpc(max_rounds=1)
        def test_jobs_add_up(parties):
            for _ in range(2):
                parties.run(lambda: crypten.cryptensor(torch.ones(1)).get_plain_text())
    """)
    result = run()
    result.assert_outcomes(passed=1, failed=4)
    assert result.outcomes["test_it[max_rounds1-max_bytes48]"] == "passed"
    text = result.reports["test_it[max_rounds0-max_bytes47]"].longreprtext
    assert "1 rounds where the marker allows 0, and 48 bytes where the marker allows 47" in text
    assert "x.get_plain_text()" in text


def test_costs_are_listed_and_saved_in_the_golden_format(pytester, write, run):
    write(SUITE)
    result = run(CRYPTENS, "--mpc-cost", "--mpc-cost-save=new/costs.json")
    rows = ["* 1 * 48  test_it.py::test_opens", "* 2 * 32  *test_two_jobs", "* 3 * 80  total"]
    result.stdout.fnmatch_lines(["*MPC cost*", *rows, "mpc: saved the cost of 2 tests*"])
    assert (pytester.path / "new/costs.json").read_text() == GOLDEN.read_text()


def test_a_later_run_fails_where_the_cost_grew_until_it_is_saved(pytester, monkeypatch, write, run):
    write(SUITE)
    record = Path(shutil.copy(GOLDEN, pytester.path / "costs.json"))
    pytester.makeini("[pytest]\nmpc_cost_compare = costs.json\nmpc_engine = CrypTen")
    run().assert_outcomes(passed=2)

    monkeypatch.setenv("SIZE", "4")
    result = run()
    assert result.outcomes == {"test_opens": "failed", "test_two_jobs": "passed"}
    result.stdout.fnmatch_lines(["*the cost grew: 64 bytes where it took 48"])

    run("--mpc-cost-save=costs.json", "-k", "opens").assert_outcomes(passed=1, deselected=1)
    saved = json.loads(record.read_text())["tests"]
    assert [cost["bytes"] for cost in saved.values()] == [64, 32]


@pytest.mark.parametrize("flag", ["--mpc-cost-compare", "--mpc-cost-save"])
@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("precious notes", "is not a file of test costs"),
        (GOLDEN.read_text().replace('"version": 1', '"version": 2'), "has version 2"),
        (GOLDEN.read_text().replace("48", "null"), "is damaged"),
    ],
    ids=["foreign", "newer", "damaged"],
)
def test_a_file_that_is_not_ours_is_refused_and_kept(pytester, run, flag, content, complaint):
    path = pytester.path / "costs.json"
    path.write_text(content)
    result = run(f"{flag}={path}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR and complaint in result.stderr.str()
    assert path.read_text() == content


def test_comparing_with_a_missing_file_says_how_to_make_it(run):
    run("--mpc-cost-compare=nowhere").stderr.fnmatch_lines(["*Make it with --mpc-cost-save*"])


@pytest.mark.parametrize("other", ["engine=native", "provider=ttp", "world-size=1"])
def test_a_record_of_another_set_up_fails_the_test(write, run, other):
    write(SUITE)
    result = run(CRYPTENS, f"--mpc-{other}", f"--mpc-cost-compare={GOLDEN}", "-k", "opens")
    result.stdout.fnmatch_lines(
        ["*recorded with 2 parties, engine crypten, provider TFP*", "*--mpc-cost-save=*"]
    )
    result.assert_outcomes(failed=1, deselected=1)


def test_each_engine_is_compared_with_its_own_record(pytester, monkeypatch, write, run):
    write(SUITE)
    record = Path(shutil.copy(GOLDEN, pytester.path / "costs.json"))
    monkeypatch.setenv("SIZE", "4")
    native = "--mpc-provider=tfp", "-k", "opens"
    run(*native, "--mpc-cost-save=costs.json").assert_outcomes(passed=1, deselected=1)
    assert record.read_text() == GOLDEN.with_name("costs-v1-engines.json").read_text()

    monkeypatch.setenv("SIZE", "5")
    record.write_text(record.read_text().replace("TFP", "tfp"))
    result = run(*native, "--mpc-cost-compare=costs.json")
    result.stdout.fnmatch_lines(["*the cost grew: 80 bytes where it took 64"])

"""What a report says of a number that the engine got wrong."""

import re
import shlex

import pytest


def test_a_failure_after_a_suspicious_opening_says_what_to_try(pytester, write, run):
    write("""
        pytestmark = pytest.mark.mpc
        C = crypten.cryptensor

        @pytest.mark.parametrize("name", ["a b"])
        def test_quotient(name):
            half = (C([150.0]) / C([300.0])).get_plain_text()
            assert abs(half.item() - 0.5) < 0.01

        def test_truncation(party):
            products = (C(torch.full([1000], 3e4)) * C(torch.full([1000], 3e4)) - 9e8)
            errors = products.get_plain_text(dst=1)
            assert party.rank == 1

        def test_impossible(parties):
            assert parties.run(lambda: C([-3.0]).erf().get_plain_text().item())[0] > -1

        def test_passes():
            (C([150.0]) / C([300.0])).get_plain_text()

        def test_ordinary():
            shifted = C([0.0]).sigmoid()
            shifted += 5
            assert shifted.get_plain_text() > (C([300.0]) * C([200.0])).get_plain_text()

        def test_large_input():
            assert (C([2e9]) + 1).get_plain_text().item() == 0
    """)
    result = run("--mpc-seed=1", f"--rootdir={pytester.path.parent}")
    result.assert_outcomes(passed=1, failed=5)
    texts = {name: report.longreprtext for name, report in result.reports.items()}
    assert [name for name in texts if "suspicious" in texts[name]] == [*texts][:3]
    assert not result.reports["test_passes"].sections
    assert re.search(r"test_it.py:\d+ opened \S+e\+0\d\n +half = ", texts["test_quotient[a b]"])
    assert re.search(r"opened -?4.295e\+09\n +errors = ", texts["test_truncation"])
    assert re.search(r"opened -10\d\S*, which erf cannot give", texts["test_impossible"])

    ranges, native = map(shlex.split, re.findall(r"  pytest (.*)", texts["test_quotient[a b]"]))
    assert re.search(r"replay this run with (\S+)", result.stdout.str())[1] in ranges
    assert native == [*ranges[:-1], "--mpc-engine", "native"]
    assert ranges[0] == "test_it.py::test_quotient[a b]"


@pytest.mark.slow
def test_the_commands_to_try_name_the_operation_and_get_it_right(write, run):
    write("""
        def test_it(party):
            half = crypten.cryptensor([150.0]) / crypten.cryptensor([300.0])
            assert abs(half.get_plain_text().item() - 0.5) < 0.01
    """)
    advice = run("--mpc-seed=1", "--mpc-world-size=3").reports["test_it"].longreprtext
    ranges, native = map(shlex.split, re.findall(r"  pytest (.*)", advice))
    assert "--mpc-world-size=3" in ranges
    text = run(*ranges).reports["test_it"].longreprtext
    assert "reciprocal at test_it.py" in text and "suspicious" not in text
    run(*native).assert_outcomes(passed=1)


def test_the_native_engine_checks_for_overflow_unless_told_not_to(write, run):
    write("""
        pytestmark = pytest.mark.mpc(engine="native")

        def squared(value):
            x = crypten.cryptensor([value])
            return x * x

        @pytest.fixture(scope="module")
        def kept(party):
            return squared(1e5)

        @pytest.mark.mpc(engine=["crypten", "native"])
        def test_opens(): squared(1e5).get_plain_text()

        def test_never_opens(): squared(1e5)
        def test_shared(kept): pass
        def test_parties(parties): parties.run(lambda: squared(1e5).get_plain_text())

        def test_fits(): squared(3e4).get_plain_text()

        @pytest.mark.mpc(check_overflow=False)
        def test_on_purpose(): squared(1e5).get_plain_text()

        def test_skips(party):
            square = squared(2.0)
            party.rank and pytest.skip()
            square.get_plain_text()
    """)
    checked = run("--mpc-seed=1")
    failed = [name for name, outcome in checked.outcomes.items() if outcome == "failed"]
    assert failed == ["test_opens[native]", "test_never_opens", "test_shared", "test_parties"]
    assert checked.outcomes["test_skips"] == "skipped"
    for name in failed:
        text = checked.reports[name].longreprtext
        assert re.search(r"mul at test_it.py:9.*return x \* x.*1e\+10.*valid range", text, re.S)

    unchecked = run("--mpc-seed=1", "--mpc-no-check-overflow", "-k", "not skips")
    unchecked.assert_outcomes(passed=7, deselected=1)
    assert unchecked.reports["test_fits"].mpc == checked.reports["test_fits"].mpc

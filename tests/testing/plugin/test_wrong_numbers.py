"""Overflow under pytest, and the options that the assertions take from their test."""

import re


def test_an_overflow_fails_the_test_unless_it_is_allowed(write, run):
    write("""
        pytestmark = pytest.mark.mpc

        def squared(value):
            x = crypten.cryptensor([value])
            return x * x

        @pytest.fixture(scope="module")
        def kept(party):
            return squared(1e9)

        def test_opens(): squared(1e9).get_plain_text()
        def test_never_opens(): squared(1e9)
        def test_shared(kept): pass
        def test_parties(parties): parties.run(lambda: squared(1e9).get_plain_text())

        def test_fits(): squared(3e4).get_plain_text()

        @pytest.mark.mpc(check_overflow=False)
        def test_on_purpose(): squared(1e9).get_plain_text()

        def test_skips(party):
            square = squared(2.0)
            party.rank and pytest.skip()
            square.get_plain_text()
    """)
    checked = run("--mpc-seed=1")
    failed = [name for name, outcome in checked.outcomes.items() if outcome == "failed"]
    assert failed == ["test_opens", "test_never_opens", "test_shared", "test_parties"]
    assert checked.outcomes["test_skips"] == "skipped"
    for name in failed:
        text = checked.reports[name].longreprtext
        assert re.search(r"mul at test_it.py:9.*return x \* x.*1e\+18.*valid range", text, re.S)

    unchecked = run("--mpc-seed=1", "--mpc-no-check-overflow", "-k", "not skips")
    unchecked.assert_outcomes(passed=6, deselected=1)
    assert unchecked.reports["test_fits"].mpc == checked.reports["test_fits"].mpc


def test_the_assertions_run_what_the_test_runs(pytester, write, run):
    pytester.makeini("[pytest]\nmpc_engine = crypten\nmpc_provider = ttp")
    write("""
        from mpcpack.testing import assert_matches_plaintext, assert_no_leak

        def set_up(x=None):
            mpc, size = crypten.cfg.mpc, crypten.communicator.get().get_world_size()
            return f"{mpc.engine} {mpc.provider} {size} {crypten.cfg.encoder.precision_bits}"

        def seen(**options):
            def fn(x):
                if crypten.is_encrypted_tensor(x) and "simulated" not in repr(x):
                    raise KeyError(set_up())

            def leaky(x):
                raise KeyError(set_up())

            with pytest.raises(Exception, match="KeyError") as first:
                assert_matches_plaintext(fn, torch.ones(1), **options)
            with pytest.raises(Exception, match="KeyError") as second:
                assert_no_leak(leaky, 1, 2, **options)
            return {raised.value.__cause__.args[0] for raised in (first, second)}

        def test_ini():
            assert seen() == {"crypten TTP 2 16"}

        @pytest.mark.mpc(engine="native", provider="TFP", config={"encoder.precision_bits": 20})
        def test_marker(parties):
            assert seen(world_size=3, config={"mpc.provider": "TTP"}) == {"native TTP 3 20"}

        @pytest.mark.mpc(engine="native", provider="TFP", config={"encoder.precision_bits": 20})
        def test_in_a_rank(party):
            assert party.rank or seen() == {"native TFP 2 20"}
    """)
    run().assert_outcomes(passed=3)

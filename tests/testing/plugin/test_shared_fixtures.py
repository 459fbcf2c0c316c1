"""Fixtures that ask for `party` and serve several tests."""

import pytest

NOTE = """
        def note(word):
            with open(f"{os.environ['LOGS']}/log{os.environ['RANK']}", "a") as log:
                print(word, file=log)
"""


@pytest.fixture
def logs(pytester, monkeypatch):
    monkeypatch.setenv("LOGS", str(pytester.path))

    def take(rank):
        words = (path := pytester.path / f"log{rank}").read_text().split()
        path.unlink()
        return words

    return take


def test_each_set_of_ranks_sets_one_up_once_and_tears_it_down_in_order(write, run, logs):
    write(
        NOTE
        + """
        @pytest.fixture(scope="session")
        def base(party):
            note("+base")
            yield crypten.cryptensor([2.0])
            crypten.comm.get().barrier()
            note("-base")

        @pytest.fixture(scope="module")
        def square(base, request):
            note("+square")
            request.addfinalizer(lambda: note("-square"))
            return base * base

        @pytest.fixture
        def opened(square):
            return round(square.get_plain_text().item())

        @pytest.fixture(scope="class", params=[1, 2])
        def attached(square, request):
            request.cls.value = square * request.param
            note(f"+class{request.param}")
            yield request.param
            note("-class")

        class TestClass:
            value = None

            @pytest.mark.parametrize("again", range(2))
            def test_it(self, attached, again):
                assert round(self.value.get_plain_text().item()) == 4 * attached

        def test_plain(): pass
        def test_first(opened): assert opened == 4
        def test_fails(party, opened): assert party.rank == 0
        def test_after_failure(opened): note("after-failure")
        def test_crashes(party, square): party.rank and os._exit(1)
        def test_after_crash(opened): note("after-crash")

        @pytest.mark.mpc(world_size=3)
        def test_more_ranks(opened): assert opened == 4

        @pytest.mark.mpc(config={"encoder.precision_bits": 20})
        def test_other_config(base): assert base.encoder.scale == 2**20

        def test_last(opened): note("last")
        """
    )
    result = run()
    result.assert_outcomes(passed=11, failed=2)
    up, down = ["+base", "+square"], ["-square", "-base"]
    assert logs(2) == up + down
    assert logs(0) == [
        *(*up, "+class1", "-class", "+class2", "-class", *down),
        *(*up, "after-failure"),
        *(*up, "after-crash", *up, "+base", "last", *["-square"] * 2, *["-base"] * 3),
    ]


def test_a_seed_replays_one_test_alone_and_old_secrets_are_told_from_new(write, run, logs):
    write(
        NOTE
        + """
        @pytest.fixture(scope="module")
        def kept(party):
            return crypten.cryptensor(torch.rand(3))

        @pytest.mark.parametrize("number", range(2))
        def test_shares(kept, number):
            new = crypten.cryptensor(torch.rand(3))
            (kept * new).get_plain_text()
            note(f"{kept.share[0]}/{new.share[0]}")

        def test_mixed_up(party, kept):
            new = crypten.cryptensor(torch.rand(3))
            [kept, new][party.rank].get_plain_text()
        """
    )
    result = run("--mpc-seed=5")
    result.assert_outcomes(passed=2, failed=1)
    assert "DesyncError" in result.reports["test_mixed_up"].longreprtext
    first, second = logs(1)
    run("--mpc-seed=5", "test_it.py::test_shares[1]").assert_outcomes(passed=1)
    assert logs(1) == [second] != [first]


@pytest.mark.slow
def test_a_model_serves_several_tests_on_each_engine_and_provider(write, run):
    write("""
        pytestmark = pytest.mark.mpc(engine=["crypten", "native"], provider=["TFP", "TTP"])

        @pytest.fixture(scope="module")
        def model(party):
            layer = crypten.nn.Linear(2, 1, bias=False)
            layer.set_parameter("weight", torch.tensor([[2.0, 3.0]]))
            layer.encrypt()(crypten.cryptensor(torch.ones(1, 2)))
            return layer

        @pytest.mark.parametrize("value", [1, 2])
        def test_it(model, value):
            output = model(crypten.cryptensor(torch.full((1, 2), float(value))))
            assert output.get_plain_text().item() == pytest.approx(5 * value, abs=0.01)
    """)
    run().assert_outcomes(passed=8)


def test_what_one_changes_in_its_rank_lasts_for_its_tests(pytester, write, run):
    pytester.makepyfile(library="LIMIT = 1")
    write("""
        import library
        MODE = "plain"

        @pytest.fixture(scope="module")
        def changed(party):
            global MODE
            MODE, seen = "changed", (library.LIMIT, os.environ.get("NARROW"))
            torch.set_default_dtype(torch.float64)
            with pytest.MonkeyPatch.context() as patches:
                patches.setenv("FLAVOUR", "mint")
                patches.setattr(library, "OTHER", 2, raising=False)
                with crypten.cfg.temp_override({"encoder.precision_bits": 20}):
                    yield seen

        @pytest.fixture
        def narrow(monkeypatch):
            monkeypatch.setenv("NARROW", "yes")
            monkeypatch.setattr(library, "LIMIT", 3)

        @pytest.mark.parametrize("again", range(2))
        def test_it(changed, narrow, again):
            assert changed == (1, None) and (library.LIMIT, library.OTHER) == (3, 2)
            assert (MODE, os.environ["FLAVOUR"]) == ("changed", "mint")
            assert crypten.cfg.encoder.precision_bits == 20 and torch.ones(1).dtype == torch.float64

        @pytest.fixture
        def found(request):
            return request.getfixturevalue("changed")

        def test_asked_for_late(found):
            assert found == (1, None)
    """)
    run().assert_outcomes(passed=3)


@pytest.mark.slow
def test_trouble_in_one_is_reported_from_its_rank(write, run):
    write("""
        import threading
        from mpcpack.testing import MultiProcessTestCase

        @pytest.fixture(scope="module")
        def guard():
            return threading.Lock()

        @pytest.fixture(scope="module")
        def stuck(party, guard): pass

        @pytest.fixture(scope="module")
        def broken(party):
            assert party.rank == 0, "in set-up"

        @pytest.fixture(scope="module")
        def absent(party):
            pytest.skip("no model")

        @pytest.fixture(scope="class")
        def messy(party):
            yield
            print("cleaning")
            assert party.rank == 0, "in teardown"

        def test_stuck(stuck): pass
        def test_broken(broken): pass
        def test_absent(absent): pass
        def test_warm(messy): pass

        @pytest.mark.mpc(fresh=True)
        def test_fresh(messy): pass

        @pytest.mark.usefixtures("messy")
        class TestUnit(MultiProcessTestCase):
            def test_it(self): pass
    """)
    result = run()
    result.assert_outcomes(passed=3, failed=2, skipped=1, errors=3)
    assert "The fixture 'guard' cannot travel" in result.reports["test_stuck"].longreprtext
    assert "in set-up" in result.reports["test_broken"].longreprtext
    for report in result.reprec.getfailures()[2:]:
        assert report.when == "teardown" and "cleaning" in report.capstdout
        assert "in teardown" in report.longreprtext and "on rank 1" in report.longreprtext

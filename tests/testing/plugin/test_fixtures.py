import pytest


def test_ordinary_fixtures_run_once_and_reach_every_rank_by_value(write, run):
    write("""
        import threading
        import mpcpack
        calls = []

        @pytest.fixture(scope="module")
        def data():
            calls.append(os.getpid())
            return {"x": torch.arange(3.0), "made_by": os.getpid()}

        @pytest.fixture(autouse=True)
        def never_sent():
            return threading.Lock()

        @pytest.fixture
        def secret():
            return mpcpack.per_rank("a", "b")

        @pytest.mark.parametrize("again", range(2))
        def test_in_ranks(party, data, secret, again):
            assert data["x"].tolist() == [0, 1, 2] and data["made_by"] != os.getpid()
            assert secret == "ab"[party.rank]
            data["x"] += 1

        LOCKED = pytest.param(threading.Lock(), marks=pytest.mark.skip)

        @pytest.mark.parametrize("value", [1, LOCKED])
        def test_only_its_own_parameter_travels(party, value):
            assert value == 1

        def test_once():
            assert calls == [os.getpid()]
    """)
    run().assert_outcomes(passed=4, skipped=1)


def test_what_fixtures_change_reaches_the_ranks_and_is_gone_afterwards(pytester, write, run):
    pytester.makepyfile(
        library="""
        LIMIT, SPARE, SETTINGS = 1, 1, {"mode": "slow"}
        class Clock:
            @staticmethod
            def now(): return 0
        """
    )
    write("""
        import library

        @pytest.fixture
        def changed(monkeypatch, tmp_path):
            (tmp_path / "input").write_text("data")
            monkeypatch.setenv("FLAVOUR", "mint")
            monkeypatch.chdir(tmp_path)
            monkeypatch.setattr(library, "LIMIT", 2)
            monkeypatch.delattr(library, "SPARE")
            monkeypatch.setitem(library.SETTINGS, "mode", "fast")
            monkeypatch.setattr(library.Clock, "now", staticmethod(lambda: 7))

        def state():
            return (
                os.environ.get("FLAVOUR"), os.path.exists("input"), library.LIMIT,
                hasattr(library, "SPARE"), library.SETTINGS["mode"], library.Clock().now(),
            )

        def test_changed(party, changed, tmp_path):
            assert state() == ("mint", True, 2, False, "fast", 7)
            assert (tmp_path / "input").read_text() == "data"

        def test_patched_in_the_rank(party, monkeypatch):
            monkeypatch.setattr(library, "LIMIT", party.rank + 10)
            monkeypatch.setattr(f"{__name__}.state", lambda: "patched")
            assert (library.LIMIT, state()) == (party.rank + 10, "patched")

        def test_restored(party):
            assert state() == (None, False, 1, True, "slow", 0)
    """)
    run().assert_outcomes(passed=3)


def test_an_imported_object_is_the_one_that_its_module_has_in_the_rank(pytester, write, run):
    pytester.makepyfile(
        library="""
        MISSING, REGISTRY = object(), {}
        def look_up(key): return REGISTRY.get(key, MISSING)
        """
    )
    write("""
        from library import MISSING, REGISTRY as TABLE, look_up

        def test_it(party):
            assert look_up("rank") is MISSING
            TABLE["rank"] = party.rank
            assert look_up("rank") == party.rank
    """)
    run().assert_outcomes(passed=1)


def test_capture_fixtures_see_their_own_rank(write, run):
    write("""
        def test_capsys(party, capsys):
            print("out", party.rank)
            print("err", file=sys.stderr)
            assert capsys.readouterr() == (f"out {party.rank}\\n", "err\\n")
            with capsys.disabled():
                print("unseen")
            print("left over")
            assert capsys.readouterr().out == "left over\\n"
            print("unread")

        def test_capfd(party, capfdbinary):
            os.write(1, b"raw %d" % party.rank)
            assert capfdbinary.readouterr().out == b"raw %d" % party.rank

        @pytest.fixture
        def verbose(caplog):
            caplog.set_level(logging.DEBUG, logger="chatty")

        def test_caplog(party, caplog, verbose):
            logging.getLogger("chatty").debug("rank %d", party.rank)
            logging.getLogger("other").info("dropped")
            with caplog.at_level(logging.INFO, logger="other"):
                logging.getLogger("other").info("kept")
            expected = [("chatty", 10, f"rank {party.rank}"), ("other", 20, "kept")]
            assert caplog.record_tuples == expected
            assert "kept" in caplog.text
            caplog.clear()
            assert (caplog.messages, caplog.text) == ([], "")

        def test_levels_are_restored(party, caplog):
            logging.getLogger("chatty").debug("dropped")
            assert not caplog.records

        def test_recwarn(party, recwarn):
            warnings.warn(f"rank {party.rank}")
            assert str(recwarn.pop(UserWarning).message) == f"rank {party.rank}"

        def test_in_the_test_process(parties, capsys, caplog):
            with pytest.warns(UserWarning, match="far"):
                parties.run(lambda: (print("hi"), logging.error("oh"), warnings.warn("far")))
            assert (capsys.readouterr().out, caplog.messages) == ("hi\\nhi\\n", ["oh", "oh"])
    """)
    result = run()
    result.assert_outcomes(passed=6, warnings=0)
    assert result.reports["test_capsys"].capstdout == "unseen\nunread\n" * 2


def test_a_fixture_that_asks_for_party_lives_in_the_ranks(pytester, write, run):
    pytester.makeconftest("""
        import crypten, pytest, torch

        @pytest.fixture
        def note(party):
            def note(word):
                with open(f"log{party.rank}", "a") as log:
                    log.write(word + " ")
            note("up")
            yield note
            note("down")

        @pytest.fixture(params=[2])
        def model(note, request):
            request.addfinalizer(lambda: note("finalizer"))
            yield crypten.nn.Linear(request.param, 1).encrypt()
            crypten.comm.get().barrier()
            note("model-down")
    """)
    write("""
        class TestIt:
            @pytest.fixture(autouse=True)
            def remember(self, party):
                self.rank = party.rank

            def test_model(self, model, note):
                assert model.encrypted and self.rank == crypten.comm.get().get_rank()
                assert model(crypten.cryptensor(torch.ones(1, 2))).shape == (1, 1)
                note("body")

        def test_fails(note):
            assert False
    """)
    assert run().outcomes == {"TestIt.test_model[2]": "passed", "test_fails": "failed"}
    for rank in (0, 1):
        words = (pytester.path / f"log{rank}").read_text().split()
        assert words == ["up", "body", "model-down", "finalizer", "down", "up", "down"]


def test_what_cannot_travel_is_named(pytester, write, run):
    write("""
        import json, threading
        LOCK = threading.Lock()

        @pytest.fixture
        def guard():
            return [threading.Lock()]

        class Fragile:
            def __reduce__(self):
                return int, ("not a number",)

        @pytest.fixture
        def fragile():
            return Fragile()

        @pytest.fixture
        def patched(monkeypatch):
            monkeypatch.setattr(json, "codecs", LOCK)

        @pytest.fixture
        def too_early():
            raise RuntimeError("Crypten not initialized. Please call crypten.init() first.")

        def test_fixture(party, tmp_path, guard): pass
        def test_loading(party, tmp_path, fragile): pass
        def test_patch(party, patched): pass
        def test_global(party): LOCK.acquire()
        def test_both(party, parties): pass
        def test_early(party, too_early): pass
        def test_next(party): pass
    """)
    result = run()
    result.assert_outcomes(failed=5, errors=1, passed=1)
    for test, complaint in {
        "test_fixture": "The fixture 'guard' cannot travel to the ranks: cannot pickle",
        "test_loading": "The fixture 'fragile' cannot travel to the ranks: invalid literal",
        "test_patch": "What monkeypatch put in json.codecs cannot travel",
        "test_global": "Could not send 'LOCK'",
        "test_both": "The fixture 'party' exists only in the ranks",
        "test_early": "Give it a `party` argument",
    }.items():
        assert complaint in result.reports[test].longreprtext


def test_pytests_fixtures_work_as_attributes_of_a_test_class(write, run):
    write("""
        from mpcpack.testing import MultiProcessTestCase

        class Checks:
            @pytest.fixture(autouse=True)
            def attach(self, caplog, capfd, request):
                self.log, self.output, self.request = caplog, capfd, request
                yield
                assert self.log is caplog

            def test_it(self):
                logging.warning("noted")
                os.write(1, os.environ["RANK"].encode())
                assert self.log.messages == ["noted"]
                assert self.output.readouterr().out == os.environ["RANK"]
                with pytest.raises(AttributeError, match="request.node.stash is not available"):
                    self.request.node.stash

        @pytest.mark.mpc
        class TestPlain(Checks): pass

        class TestUnit(Checks, MultiProcessTestCase): pass
    """)
    run().assert_outcomes(passed=2)


def test_what_keeps_a_class_from_travelling_is_named(write, run):
    write("""
        import threading
        from mpcpack.testing import MultiProcessTestCase
        LOCK = threading.Lock()

        def helper():
            return [LOCK for _ in "a"]

        class TestAttribute:
            def setup_method(self):
                self.guard = threading.Lock()
            def test_it(self, party): pass

        class TestSibling:
            def test_it(self, party): return super()
            def other(self): helper()

        class TestUnit(MultiProcessTestCase):
            def test_it(self): super().test_it()
            def other(self): helper()
    """)
    reports = run().reports
    assert "self.guard cannot travel" in reports["TestAttribute.test_it"].longreprtext
    for name in ("TestSibling.test_it", "TestUnit.test_it"):
        assert "'LOCK', which helper() uses" in reports[name].longreprtext


def test_a_rank_can_send_on_the_functions_of_its_test_module(write, run):
    write("""
        from mpcpack.runtime.shipping.calls import open_call, ship_call

        def job():
            return 5

        def test_it(party):
            (sent, *_), _ = open_call(ship_call(job, (), {}, [0], 1)[0].pickled)
            assert sent is not job and sent() == 5
    """)
    run().assert_outcomes(passed=1)


def test_patches_of_wider_fixtures_reach_the_ranks_or_are_named(pytester, write, run):
    pytester.makepyfile(
        library="""
        A, B, TABLE, NESTED = 0, 0, {"gone": 1}, {"model": {"width": 1}}
        def fetch(): return "real"
        def send(): return "real"
        """
    )
    write("""
        import functools, threading
        from unittest import mock
        import library

        @pytest.fixture(scope="session")
        def early():
            with pytest.MonkeyPatch.context() as patches:
                patches.setattr(library, "A", 1)
                patches.setitem(library.NESTED["model"], "width", 2)
                yield

        @pytest.fixture(scope="class")
        def mocked():
            started = mock.patch("library.fetch", return_value="fake")
            started.start()
            send = library.send
            with (
                mock.patch.object(library, "B", 2),
                mock.patch.dict(library.TABLE, x=1, clear=True),
                mock.patch("library.send", functools.wraps(send)(lambda: send() + "ly")),
            ):
                yield
            started.stop()

        @pytest.fixture(scope="class")
        def locked():
            with mock.patch("library.B", threading.Lock()):
                yield

        def state():
            return library.A, library.NESTED["model"]["width"], library.B, library.TABLE

        def test_plain(early): pass

        class TestMocked:
            def test_it(self, party, mocked):
                assert state() == (1, 2, 2, {"x": 1}) and library.fetch() == "fake"
                library.fetch.assert_called_once_with()
                assert library.send() == "really"

        class TestLocked:
            def test_it(self, party, locked): pass

        def test_undone(party):
            assert state() == (1, 2, 0, {"gone": 1}) and library.fetch() == "real"
    """)
    result = run()
    result.assert_outcomes(passed=3, failed=1)
    text = result.reports["TestLocked.test_it"].longreprtext
    assert "What mock.patch put in library.B cannot travel" in text


def test_a_global_can_be_looked_up_by_a_computed_name(write, run):
    write("""
        import threading
        SMALL, LARGE, LOCK = 1, 2, threading.Lock()

        def look_up(name):
            return globals()[name]

        @pytest.fixture
        def size(party):
            return eval("LARGE")

        def test_direct(party):
            assert globals()["SMALL"] == 1
            with pytest.raises(TypeError, match="The global 'LOCK' cannot travel"):
                globals()["LOCK"].acquire()

        def test_helper(party): assert look_up("LARGE") == 2
        def test_fixture(size): assert size == 2
        def test_module(party): assert getattr(sys.modules[__name__], "SMALL") == 1
    """)
    run().assert_outcomes(passed=4)


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="pytest 9 has the fixture")
def test_subtests_are_reported_once_for_all_ranks(write, run):
    write("""
        def test_it(party, subtests):
            for number in range(3):
                with subtests.test("square", number=number):
                    square = crypten.cryptensor([number]).square().get_plain_text().item()
                    assert party.rank == 0 or square != 1
            with subtests.test("later"):
                pytest.skip("not today")

        def test_passes(party, subtests):
            with subtests.test(): pass
    """)
    result = run()
    assert result.outcomes == {
        "test_it [square] (number=0)": "passed",
        "test_it [square] (number=1)": "failed",
        "test_it [square] (number=2)": "passed",
        "test_it [later]": "skipped",
        "test_it": "failed",
        "test_passes (<subtest>)": "passed",
        "test_passes": "passed",
    }
    text = result.reports["test_it [square] (number=1)"].longreprtext
    assert "1 != 1" in text and "failed on rank 1" in text

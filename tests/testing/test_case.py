"""MultiProcessTestCase, under unittest and under pytest."""

import unittest
from importlib import import_module

import crypten
import numpy.random  # noqa: F401
import pytest

# pytester forgets the modules that a session imported, and these do not load twice.
import mpcpack.testing.plugin.controller.running

SUITE = """
    import os, random, time, unittest
    import crypten, torch
    from crypten.config import cfg
    from mpcpack.testing import MultiProcessTestCase

    def note(word):
        with open("log", "a") as log:
            log.write(word + "\\n")

    class Shared:
        def test_product(self):
            x = crypten.cryptensor(torch.tensor([3.0]))
            self.assertAlmostEqual((x * x).get_plain_text().item(), 9, places=2)
            self.assertEqual(self.rank, crypten.comm.get().get_rank())
            self.assertEqual(self.world_size, crypten.comm.get().get_world_size())

    class TestA(MultiProcessTestCase, Shared):
        @classmethod
        def setUpClass(cls):
            cls.prepared = "once"

        def setUp(self):
            cfg.mpc.provider = "TTP"
            cfg.encoder.precision_bits = 20
            super().setUp(world_size=3)
            os.leaked = self.rank >= 0
            self.addCleanup(note, f"cleanup {self.rank}")

        def tearDown(self):
            note(f"tearDown {self.rank}")
            del os.leaked

        def test_settings(self):
            self.assertEqual((self.world_size, self.prepared), (3, "once"))
            self.assertEqual(crypten.cryptensor([1.0]).encoder.scale, 2**20)
            self.assertEqual(crypten.mpc.get_default_provider().NAME, "TTP")
            draws = crypten.comm.get().all_gather(torch.tensor(random.getrandbits(60)))
            self.assertEqual(len(set(map(int, draws))), 3)

    class TestB(MultiProcessTestCase, Shared):
        MPC_OPTIONS = dict(world_size=3, provider="TTP", config={"functions.exp_iterations": 9})

        def test_starts_clean(self):
            self.assertEqual((cfg.encoder.precision_bits, cfg.functions.exp_iterations), (16, 9))
            self.assertEqual((self.world_size, cfg.mpc.provider), (3, "TTP"))
            self.assertFalse(hasattr(os, "leaked"))

    class TestC(MultiProcessTestCase):
        def test_fails_on_one(self):
            self.assertEqual(self.rank, 0, "only the first")

        def test_raises(self):
            raise KeyError("missing")

        def test_skips_on_one(self):
            if self.rank == 1:
                self.skipTest("not here")
            crypten.comm.get().barrier()

        def test_skip_hides_no_failure(self):
            if self.rank == 0:
                self.skipTest("early")
            time.sleep(0.5)
            self.fail("late")

        def test_subtest(self):
            with self.subTest("skipped"):
                self.skipTest("only this one")
            with self.subTest(rank=self.rank):
                self.assertEqual(self.rank, 0)

        @unittest.expectedFailure
        def test_expected(self):
            self.assertEqual(self.rank, 0)
"""
FAILING = ["test_fails_on_one", "test_raises", "test_skip_hides_no_failure", "test_subtest"]
LOG = sorted(2 * ["tearDown -1", *(f"cleanup {rank}" for rank in range(-1, 3))])


@pytest.fixture
def suite(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(test_existing=SUITE)
    yield
    assert (crypten.cfg.mpc.provider, crypten.cfg.encoder.precision_bits) == ("TFP", 16)
    assert sorted((pytester.path / "log").read_text().splitlines()) == LOG


def test_an_existing_suite_runs_under_unittest(pytester, suite):
    pytester.syspathinsert()
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromModule(import_module("test_existing")).run(result)
    failures, errors = (
        {case._testMethodName: text for case, text in each}
        for each in (result.failures, result.errors)
    )
    assert sorted(failures | errors) == FAILING and list(errors) == ["test_raises"]
    assert (result.testsRun, len(result.expectedFailures)) == (10, 1)
    assert [reason for _, reason in result.skipped] == ["not here"]
    for part in ("rank 1 raised AssertionError", "self.assertEqual(self.rank, 0", "'seed': "):
        assert part in failures["test_fails_on_one"]
    assert "in subTest(rank=1)" in failures["test_subtest"]


def test_an_existing_suite_runs_under_pytest(pytester, suite):
    result = pytester.runpytest_inprocess("-p", "mpc", "-rf")
    result.assert_outcomes(passed=4, failed=4, skipped=1, xfailed=1)
    result.stdout.fnmatch_lines(
        [">*only the first*", "*failed on rank 1*", *(f"FAILED*::{name}*" for name in FAILING)]
    )


def test_markers_flags_and_fixtures_reach_a_unittest_class(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile("""
        import crypten, pytest
        from mpcpack.testing import MultiProcessTestCase

        class TestIt(MultiProcessTestCase):
            @pytest.fixture(autouse=True)
            def folder(self, tmp_path):
                self.where = tmp_path

            def test_flag(self):
                assert self.world_size == 3 and self.where.is_dir()

            @pytest.mark.mpc(world_size=2, max_rounds=0)
            def test_marker(self):
                assert self.world_size == 2
                crypten.cryptensor([1.0]).get_plain_text()
    """)
    result = pytester.runpytest_inprocess("-p", "mpc", "--mpc-world-size=3")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*over budget: 1 rounds where the marker allows 0"])


@pytest.mark.parametrize(
    ("options", "changes", "expected"),
    [
        ({}, {}, "native TTP"),
        ({"provider": "tfp"}, {}, "native TFP"),
        ({"engine": "crypten"}, {}, "crypten TFP"),
        ({}, {"mpc.provider": "TFP", "mpc.engine": "crypten"}, "crypten TFP"),
    ],
)
def test_the_default_is_native_with_a_dealer_and_set_up_has_the_last_word(
    options, changes, expected
):
    class Case(mpcpack.testing.MultiProcessTestCase):
        MPC_OPTIONS = options

        def setUp(self):
            for key, value in changes.items():
                setattr(crypten.cfg, key, value)

        def test_it(self):
            mpc = crypten.cfg.mpc
            self.assertEqual(f"{mpc.engine} {mpc.provider}", expected)
            self.assertEqual(crypten.communicator.get().ttp_initialized, "TTP" in expected)

    unittest.TestSuite([Case("test_it")]).run(result := unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures) == (1, [], [])

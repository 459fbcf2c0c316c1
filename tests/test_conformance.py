"""The conformance run forgives only what its list allows."""

import runpy
import unittest
from pathlib import Path

import pytest
from crypten.config import cfg

RUNNER = runpy.run_path(str(Path(__file__).parents[1] / "conformance/run.py"))


@pytest.mark.parametrize(
    ("listed_as", "errors", "outcome"),
    [
        (None, {0: AssertionError}, "failed"),
        ("unlucky", {0: AssertionError}, "unlucky"),
        ("unlucky", {0: AssertionError, 2: AssertionError}, "failed"),
        ("unlucky", {0: RuntimeError}, "failed"),
        ("unlucky", {}, "passed"),
        ("inapplicable", {0: RuntimeError}, "inapplicable"),
    ],
)
def test_only_a_listed_test_gets_more_seeds(listed_as, errors, outcome, request):
    class Case(unittest.TestCase):
        MPC_OPTIONS = {}  # noqa: RUF012

        def test_it(self):
            if error := errors.get(self.MPC_OPTIONS["seed"]):
                raise error

    request.addfinalizer(lambda before=cfg.config: cfg.set_config(before))
    exceptions = {"unlucky": {}, "inapplicable": {}, listed_as: {"*.Case.test_it": "a cause"}}
    record = RUNNER["run_test"](Case("test_it"), 0, exceptions)
    assert record["outcome"] == outcome
    assert RUNNER["report"]([record]) == (outcome != "failed")

"""A decorated function does in a rank what it would do in the caller."""

import contextlib
import functools
import logging
import os
from unittest import mock

import crypten
import pytest
from crypten.config import cfg

from mpcpack import PartyError
from mpcpack.testing import cost_budget


@contextlib.contextmanager
def variable(name):
    os.environ[name] = "set"
    yield


@functools.singledispatch
def depth(value):
    return 0


@depth.register
def _(value: list):
    return 1 + depth(value[0])


def test_context_managers_travel_as_decorators(warm):
    @crypten.no_grad()
    @cfg.temp_override({"functions.exp_iterations": 3})
    @variable("DECORATED")
    def job():
        tracks = crypten.CrypTensor.AUTOGRAD_ENABLED
        return tracks, crypten.cfg.functions.exp_iterations, os.environ["DECORATED"]

    assert warm().run(job) == [(False, 3, "set")] * 2


def test_a_budget_can_decorate_the_job(warm):
    with pytest.raises(PartyError, match="over budget"):
        warm().run(cost_budget(rounds=0)(lambda: crypten.comm.get().barrier()))


def test_mock_patches_the_ranks_own_objects(warm):
    @mock.patch.dict(os.environ, PATCHED="yes")
    @mock.patch.object(logging.lastResort, "level", 7)
    @mock.patch("os.getlogin", return_value="nobody")
    def job(getlogin):
        return os.getenv("PATCHED"), logging.lastResort.level, os.getlogin()

    assert warm().run(job) == [("yes", 7, "nobody")] * 2


def test_a_dispatching_function_keeps_its_cases(warm):
    assert warm().run(lambda: (depth([[1]]), depth.__name__)) == [(2, "depth")] * 2

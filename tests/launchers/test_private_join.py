import runpy
from pathlib import Path

import numpy
import pytest

import mpcpack

JOB = runpy.run_path(str(Path(__file__).parents[2] / "launchers/private_join.py"))


@pytest.mark.slow
def test_the_secret_join_and_its_plain_twin_match_pandas(warm, tmp_path):
    files = JOB["write_examples"](tmp_path)
    parties = warm(2, engine="native", transport="shm", seed=0)
    secret = parties.run(JOB["job"], mpcpack.per_rank(*files))[0]
    plain = JOB["statistics"](*map(JOB["read"], files, [JOB["CLINIC"], JOB["LAB"]]))
    for name, expected in JOB["with_pandas"](*files).items():
        numpy.testing.assert_allclose(plain[name], expected, rtol=1e-9)
        numpy.testing.assert_allclose(secret[name], expected, rtol=1e-3)


def test_a_repeated_id_is_refused(tmp_path):
    (path := tmp_path / "lab.csv").write_text("id,s5,progression\n7,1,2\n7,3,4\n")
    with pytest.raises(ValueError, match="each id only once"):
        JOB["read"](path, JOB["LAB"])

import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_secret_training_is_within_two_points_of_torch(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "launchers/digits_adam.py"), run_name="__main__")
    secret, plain = map(float, re.findall(r"accuracy.* ([\d.]+)%", capsys.readouterr().out))
    assert plain > 90
    assert abs(secret - plain) <= 2

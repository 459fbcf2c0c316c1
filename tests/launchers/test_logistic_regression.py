import re
import runpy
from pathlib import Path


def test_encrypted_training_is_within_two_points_of_plaintext(capsys):
    runpy.run_path(
        str(Path(__file__).parents[2] / "launchers/logistic_regression.py"), run_name="__main__"
    )
    output = capsys.readouterr().out
    encrypted, plain = map(float, re.findall(r"accuracy.* ([\d.]+)%", output))
    assert plain > 90
    assert abs(encrypted - plain) <= 2
    assert "epoch 30/30" in output

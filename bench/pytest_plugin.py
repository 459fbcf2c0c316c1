"""What the pytest plugin costs: unused, for each Hypothesis example, and in checks for overflow."""

import argparse
import os
import re
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from measuring import print_ratio, print_row
from test_suites import python

EXAMPLES = """
import crypten, mpcpack, pytest, torch
from hypothesis import given, settings, strategies as st

def square(value):
    x = crypten.cryptensor(torch.full([4], value / 1e4))
    assert torch.allclose((x * x).get_plain_text(), torch.tensor(value**2 / 1e8), atol=0.01)

@pytest.fixture(scope="module")
def warm():
    with mpcpack.Parties(2) as parties:
        parties.run(square, 0)
        yield parties

@pytest.mark.mpc
def test_start_ranks():
    square(0)

@pytest.mark.parametrize("turn", range({turns}))
class TestInTurns:
    def test_jobs(self, warm, turn):
        for value in range(200):
            warm.run(square, value)

    @pytest.mark.mpc
    @settings(max_examples=200, database=None)
    @given(value=st.integers(0, 10**4))
    def test_examples(self, turn, value):
        square(value)
"""
NATIVE = """
import crypten, pytest, torch

def small_products():
    x = crypten.cryptensor(torch.rand(4))
    for _ in range(100):
        (x * x).get_plain_text()

def large_products():
    x = crypten.cryptensor(torch.rand(100_000))
    for _ in range(20):
        (x * x).get_plain_text()

def softmax():
    x = crypten.cryptensor(torch.rand(64, 64))
    for _ in range(5):
        x.softmax(-1).get_plain_text()

def training():
    layers = crypten.nn.Linear(64, 64), crypten.nn.ReLU(), crypten.nn.Linear(64, 1)
    model, loss = crypten.nn.Sequential(*layers).encrypt(), crypten.nn.MSELoss()
    x, y = (crypten.cryptensor(torch.rand(32, width)) for width in (64, 1))
    for _ in range(10):
        model.zero_grad()
        (error := loss(model(x), y)).backward()
        model.update_parameters(0.01)
        error.get_plain_text()

OFF = pytest.param("off", marks=pytest.mark.mpc(check_overflow=False))

@pytest.mark.mpc(engine="native")
@pytest.mark.parametrize("check", [OFF, "on"])
@pytest.mark.parametrize("work", [small_products, large_products, softmax, training])
@pytest.mark.parametrize("turn", range({turns}))
def test_it(work, turn, check):
    work()
"""


def run_pytest(folder: Path, *arguments: str) -> tuple[float, dict[str, list[float]]]:
    """The command's seconds, and those of each test's calls in all turns."""
    report = "--junitxml=report.xml", "-o", "junit_duration_report=call"
    seconds, output, code = python(folder, dict(os.environ), "-m", "pytest", *report, *arguments)
    if code:
        raise SystemExit(output)
    calls = defaultdict(list)
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        calls[re.sub(r"\[\d+", "", case.attrib["name"]).rstrip("]")].append(
            float(case.attrib["time"])
        )
    return seconds, calls


def unused(folder: Path, turns: int) -> None:
    source = "import pytest\n@pytest.mark.parametrize('n', range(1000))\ndef test_it(n): pass"
    (folder / "test_plain.py").write_text(source)
    seconds = [
        [run_pytest(folder, "test_plain.py", *flags)[0] for flags in (["-p", "no:mpc"], [])]
        for _ in range(3 * turns)
    ]
    without, with_it = map(statistics.median, zip(*seconds, strict=True))
    times = (f"{each * 1e3:,.2f} ms" for each in (without, with_it))
    print_row("1,000 plain tests, against no plugin", *times, f"{with_it / without:.2f}x")


def examples(folder: Path, turns: int) -> None:
    (folder / "test_examples.py").write_text(EXAMPLES.format(turns=turns))
    calls = run_pytest(folder, "test_examples.py")[1]
    jobs, drawn = (statistics.median(calls[name]) for name in ("test_jobs", "test_examples"))
    print_ratio("200 examples, against 200 warm jobs", jobs, drawn, within=2)


def overflow(folder: Path, turns: int) -> None:
    (folder / "test_native.py").write_text(NATIVE.format(turns=2 * turns + 1))
    calls = run_pytest(folder, "test_native.py")[1]
    for work in ("small_products", "large_products", "softmax", "training"):
        off, on = (statistics.median(calls[f"test_it-{work}-{check}"]) for check in ("off", "on"))
        print_ratio(f"{work.replace('_', ' ')}, against no overflow check", off, on, within=1.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5, help="each figure is a median of these")
    parts = {part.__name__: part for part in (unused, examples, overflow)}
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    print_row("", "peer", "mpcpack", "ratio", "target")
    with tempfile.TemporaryDirectory() as name:
        for part in [parts[arguments.only]] if arguments.only else parts.values():
            part(Path(name), arguments.turns)


if __name__ == "__main__":
    main()

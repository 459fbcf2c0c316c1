"""What a suite costs: 200 small MPC tests beside one, and CrypTen's tests on both base classes.

Every figure is the wall time of a whole command, its imports included.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import plain_crypten
from measuring import median_seconds, print_ratio, print_row

BENCH = Path(__file__).resolve().parent
MODULES = ["test.test_communicator", "test.test_optim", "test.test_distributions"]
SMALL_TESTS = """
import crypten, pytest, torch

@pytest.mark.mpc(world_size=2)
@pytest.mark.parametrize("value", range({count}))
def test_square(value):
    x = crypten.cryptensor(torch.full([4], value / 8))
    assert torch.allclose((x * x).get_plain_text(), torch.tensor(value**2 / 64), atol=0.01)
"""
# CrypTen's `test` package with its own base class. The ranks that it spawns import this first.
PLAIN_PACKAGE = """
from importlib.metadata import distribution
import plain_crypten

plain_crypten.import_crypten()
__path__ = [str(distribution("crypten").locate_file("test"))]
"""
LIST_TESTS = """
import sys, unittest
for module in unittest.defaultTestLoader.loadTestsFromNames(sys.argv[1:]):
    print(*(test.id() for group in module for test in group))
"""


def python(folder: Path, environment: dict[str, str], *arguments: str) -> tuple[float, str, int]:
    """Seconds, output and exit code. CrypTen's class can leave processes, so they are ended."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *arguments]
        streams = {"stdout": output, "stderr": output}
        process = subprocess.Popen(
            command, cwd=folder, env=environment, **streams, start_new_session=True
        )
        try:
            process.wait(timeout=3600)
            seconds = time.perf_counter() - start
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return seconds, output.read(), process.returncode


def small_tests(folder: Path, count: int) -> float:
    name = f"test_{count}.py"
    (folder / name).write_text(SMALL_TESTS.format(count=count))

    def run() -> None:
        _, output, _ = python(folder, dict(os.environ), "-m", "pytest", "-q", name)
        if f"{count} passed" not in output or "failed" in output:
            raise SystemExit(output)

    return median_seconds(run, 3)


def base_classes(folder: Path, every: int) -> None:
    (folder / "plain/test").mkdir(parents=True)
    (folder / "plain/test/__init__.py").write_text(PLAIN_PACKAGE)
    theirs = {**plain_crypten.environment(), "PYTHONPATH": f"{folder / 'plain'}:{BENCH}"}
    ours = {**os.environ, "PYTHONPATH": str(BENCH.parent / "conformance/shim")}
    listed = python(folder, ours, "-c", LIST_TESTS, *MODULES)[1].split()
    tests = [word for word in listed if word.startswith("test.test_")][::every]

    our_seconds, our_output, code = python(folder, ours, "-m", "unittest", *tests)
    if code or not tests:
        raise SystemExit(our_output)
    their_seconds, their_output, _ = python(folder, theirs, "-m", "unittest", *tests)
    print_ratio(
        f"{len(tests)} of CrypTen's tests, its class", their_seconds, our_seconds, faster=10
    )
    for side, output in (("CrypTen's class", their_output), ("ours", our_output)):
        verdicts = [line for line in output.splitlines() if line.startswith(("OK", "FAILED"))]
        print(f"  unittest on {side}: {verdicts[-1] if verdicts else output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sample",
        type=int,
        default=1,
        metavar="N",
        help="time every Nth of CrypTen's tests; our one start-up then weighs N times as much",
    )
    every = max(1, parser.parse_args().sample)
    print_row("", "peer", "mpcpack", "ratio", "target")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        one, many = small_tests(folder, 1), small_tests(folder, 200)
        print_ratio("200 small tests, against one", one, many, within=3)
        base_classes(folder, every)


if __name__ == "__main__":
    main()

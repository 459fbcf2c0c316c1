"""Runs CrypTen's own tests, from its installed wheel, on mpcpack's MultiProcessTestCase.

Each result is appended to a file as it comes, so a run can be resumed or split into shards.
The exit code is 1 if any test fails, other than in a way that exceptions.toml allows.
"""

import argparse
import json
import os
import pkgutil
import random
import sys
import tempfile
import time
import tomllib
import unittest
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from fnmatch import fnmatchcase
from importlib import import_module
from io import StringIO
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXCEPTIONS = tomllib.loads((HERE / "exceptions.toml").read_text())
LEFT_OUT = {
    "test_cuda": "needs a GPU",
    "test_models": "needs torchvision, and downloads its weights",
    "test_baseOT": "the wheel lacks the package that it tests, crypten.mpc.primitives.ot",
    "test_benchmark": "CrypTen skips all of it, and it does not import from a wheel",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="run only tests whose name matches, such as 'test_nn.*TFP*'")
    add("--slice", action="store_true", help="run the two-minute selection in slice.txt")
    add("--engine", choices=list(EXCEPTIONS), default="native")
    add("--transport", choices=["gloo", "shm"], default="gloo")
    add("--seed", type=int, default=0, help="of every test's random data and shares (default: 0)")
    add("--timeout", type=float, default=1800, help="seconds for one test (default: 1800)")
    add("--shard", default="1/1", metavar="I/N", help="run every Nth test, from the Ith")
    add("--results", type=Path, help="default: a file in build/, named after the options")
    add("--resume", action="store_true", help="keep the results so far, and run the other tests")
    add("--failed", action="store_true", help="as --resume, and also run again those that failed")
    add("--report", nargs="+", type=Path, metavar="FILE", help="run nothing; count these results")
    arguments = parser.parse_args()
    shard, _, shards = arguments.shard.partition("/")
    if not (shard.isdigit() and shards.isdigit() and 1 <= int(shard) <= int(shards)):
        parser.error(f"--shard must be like 1/4, not {arguments.shard!r}")
    arguments.shard = slice(int(shard) - 1, None, int(shards))
    part = "-slice" * arguments.slice + f"-{shard}of{shards}" * (shards != "1")
    part += f"-{arguments.engine}"
    default = HERE.parent / "build" / f"conformance-{arguments.transport}{part}.jsonl"
    arguments.results = (arguments.results or default).resolve()
    return arguments


def slice_patterns() -> list[str]:
    lines = (HERE / "slice.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def matches(test: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(test, pattern) for pattern in patterns)


def flatten(suite: Iterable) -> Iterator[unittest.TestCase]:
    for each in suite:
        yield from flatten(each) if isinstance(each, unittest.TestSuite) else [each]


def name_of(test: unittest.TestCase) -> str:
    return test.id().removeprefix("test.")


def load_tests(patterns: list[str]) -> list[unittest.TestCase]:
    sys.path.insert(0, str(HERE / "shim"))
    found = [module.name for module in pkgutil.iter_modules(import_module("test").__path__)]
    wanted = [pattern.partition(".")[0] for pattern in patterns]
    modules = [
        n for n in found if n.startswith("test_") and n not in LEFT_OUT and matches(n, wanted)
    ]
    loader = unittest.defaultTestLoader
    suites = (loader.loadTestsFromModule(import_module(f"test.{name}")) for name in modules)
    return [test for test in flatten(suites) if matches(name_of(test), patterns)]


def read_results(path: Path) -> dict[str, dict]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["test"]: record for record in map(json.loads, lines)}


def attempt(test: unittest.TestCase, seed: int) -> tuple[unittest.TestResult, str]:
    import numpy
    import torch
    from crypten.config import cfg

    from mpcpack.testing import MultiProcessTestCase

    cfg.load_config(None)  # test_common leaves random settings behind
    cfg.mpc.engine = MultiProcessTestCase.MPC_OPTIONS.get(
        "engine", "native"
    )  # if it uses no parties
    for reseed in (random.seed, numpy.random.seed, torch.manual_seed):
        reseed(seed)  # this and the engine are for the tests that use no parties
    getattr(test, "MPC_OPTIONS", {})["seed"] = seed
    result, output = unittest.TestResult(), StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        type(test)(test._testMethodName).run(result)
    return result, output.getvalue()


def cause_of(test: str, listed: dict[str, str]) -> str | None:
    return next((cause for pattern, cause in listed.items() if fnmatchcase(test, pattern)), None)


def run_test(test: unittest.TestCase, seed: int, exceptions: dict[str, dict[str, str]]) -> dict:
    name, started = name_of(test), time.perf_counter()
    if cause := cause_of(name, exceptions["inapplicable"]):
        return {"test": name, "outcome": "inapplicable", "cause": cause, "seconds": 0}
    result, output = attempt(test, seed)
    record = {"test": name, "outcome": "skipped" if result.skipped else "passed"}
    if not result.wasSuccessful():
        problems = "\n".join(text for _, text in result.errors + result.failures)
        record.update(outcome="failed", error=problems[-6000:], output=output[-2000:])
        retries = (attempt(test, seed + step)[0].wasSuccessful() for step in (1, 2))
        if (cause := cause_of(name, exceptions["unlucky"])) and not result.errors and all(retries):
            record.update(outcome="unlucky", cause=cause)
    return {**record, "seconds": round(time.perf_counter() - started, 3)}


def run_tests(tests: list[unittest.TestCase], arguments: argparse.Namespace) -> None:
    for place, test in enumerate(tests, start=1):
        record = run_test(test, arguments.seed, EXCEPTIONS[arguments.engine])
        if place == len(tests) or type(tests[place]) is not type(test):
            test.doClassCleanups()
        with arguments.results.open("a") as file:
            file.write(json.dumps(record) + "\n")
        progress = f"{place}/{len(tests)}"
        print(f"{progress:>7} {record['outcome']:7} {record['seconds']:7.2f} s  {record['test']}")
        sys.stdout.flush()


def report(records: list[dict]) -> bool:
    """Prints the count, and returns whether there are tests and none has failed."""
    for record in records:
        if details := [record[key] for key in ("cause", "error") if key in record]:
            print(f"\n{record['outcome'].upper()} {record['test']}", *details, sep="\n")
    counts = Counter(record["outcome"] for record in records)
    print(
        f"\n{len(records)} tests in {sum(record['seconds'] for record in records):.0f} s: "
        f"{counts['passed']} passed, {counts['unlucky']} unlucky, {counts['failed']} failed, "
        f"{counts['inapplicable']} inapplicable, {counts['skipped']} skipped by CrypTen"
    )
    return bool(records) and not counts["failed"]


def main() -> int:
    arguments = parse_arguments()
    if arguments.report:
        merged = {test: r for path in arguments.report for test, r in read_results(path).items()}
        return not report(list(merged.values()))

    from mpcpack.runtime.processes.forking import start_fork_server
    from mpcpack.testing import MultiProcessTestCase

    start_fork_server()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # for the tests that start their own parties
    warnings.simplefilter("ignore")
    options = {name: getattr(arguments, name) for name in ("engine", "transport", "timeout")}
    MultiProcessTestCase.MPC_OPTIONS = {name: value for name, value in options.items() if value}
    patterns = arguments.patterns or (slice_patterns() if arguments.slice else ["*"])
    tests = load_tests(patterns)[arguments.shard]

    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    if not (arguments.resume or arguments.failed):
        arguments.results.write_text("")
    earlier = read_results(arguments.results)
    done = {t for t, r in earlier.items() if not (arguments.failed and r["outcome"] == "failed")}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # some tests write where they stand
        run_tests([test for test in tests if name_of(test) not in done], arguments)
        os.chdir(HERE)
    results = read_results(arguments.results)
    return not report([results[name_of(test)] for test in tests])


if __name__ == "__main__":
    sys.exit(main())

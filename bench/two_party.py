"""The provider "2PC" beside SPU's CHEETAH, by the CPU time of both parties after set-up.

    python bench/two_party.py [ROW ...] [growth] [memory] [regression]

"matmul" and "bert" run only when named. SPU needs an environment of its own, which `make bench`
makes in .venv-spu; SPU_PYTHON overrides it. Bytes are both directions together. Transfers are made
in batches, so each figure is a mean over several runs.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import crypten
import numpy as np
import torch
from engines import BertLayer

import mpcpack
from mpcpack.wire.steps import current_steps

HERE = Path(__file__).parent
SPU_PYTHON = os.environ.get("SPU_PYTHON", HERE.parent / ".venv-spu/bin/python")


class Row(NamedTuple):
    work: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    most_bytes: int
    times_faster: float = 0  # than CHEETAH; zero where it is not run
    runs: int = 3


ROWS = {
    "relu": Row(torch.relu, [(100_000,)], 150 * 100_000, 3),
    "gelu": Row(torch.nn.functional.gelu, [(10_000,)], 2200 * 10_000, 3),
    "softmax": Row(lambda x: x.softmax(-1), [(128, 128)], 3400 * 128**2, 1.5),
    "product": Row(torch.mul, [(100_000,)] * 2, 900 * 100_000, 1),
    "log": Row(lambda x: x.log(), [(5_000,)], 3000 * 5_000),
    "reciprocal": Row(torch.reciprocal, [(5_000,)], 6000 * 5_000),
    "matmul": Row(torch.matmul, [(128, 768), (768, 768)], 80 * 10**6, 5, runs=1),
    "bert": Row(BertLayer().eval(), [(128, 768)], 3 * 10**9, runs=1),
}


class Measured(NamedTuple):
    seconds: float
    rounds: float
    size: float
    result: np.ndarray


def in_party(work: Any, inputs: list[torch.Tensor], runs: int) -> Measured:
    torch.set_num_threads(1)
    ledger, start = current_steps("bench").ledger, crypten.cryptensor(torch.zeros(64, 64))
    (start @ start).relu()  # all of the set-up
    if isinstance(work, crypten.nn.Module):
        work.encrypt()
    secrets = [list(map(crypten.cryptensor, inputs)) for _ in range(runs)]  # so nothing is kept
    before = np.array([time.process_time(), ledger.rounds, ledger.sent + ledger.received])
    with crypten.no_grad():
        for operands in secrets:
            result = work(*operands)
    spent = [time.process_time(), ledger.rounds, ledger.sent + ledger.received] - before
    return Measured(*spent / runs, result.get_plain_text().numpy())


def parties(**options: Any) -> mpcpack.Parties:
    return mpcpack.Parties(2, provider="2PC", checks=False, timeout=1800, **options)


def on_ours(ranks: mpcpack.Parties, work: Any, inputs: list[torch.Tensor], runs: int) -> Measured:
    if isinstance(work, torch.nn.Module):
        work = crypten.nn.from_pytorch(work, *inputs)
    first, second = ranks.run(in_party, work, inputs, runs)
    return first._replace(seconds=first.seconds + second.seconds)


def on_cheetah(name: str, inputs: list[torch.Tensor], runs: int) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        given, taken = Path(folder, "inputs.npz"), Path(folder, "result.npz")
        np.savez(given, *(each.numpy() for each in inputs))
        command = [SPU_PYTHON, HERE / "cheetah_peer.py", name, given, taken, str(runs)]
        log = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=folder)
        found = re.findall(r"send bytes (\d+), recv bytes (\d+), send actions (\d+)", log.stdout)
        sent, received, rounds = np.array(found[1:], float).mean(0)
        with np.load(taken) as saved:
            return Measured(float(saved["seconds"]), rounds, sent + received, saved["result"])


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def compare(ranks: mpcpack.Parties, name: str) -> None:
    row = ROWS[name]
    inputs = [2 * torch.randn(shape) for shape in row.shapes]
    if name in ("log", "reciprocal"):
        inputs = [inputs[0].exp() + 0.1]
    with torch.no_grad():
        true = row.work(*inputs).numpy()
    found = {"2PC": on_ours(ranks, row.work, inputs, row.runs)}
    notes = {"2PC": f"{row.most_bytes / 1e6:g} MB: {verdict(found['2PC'].size <= row.most_bytes)}"}
    if row.times_faster:
        found["CHEETAH"] = on_cheetah(name, inputs, row.runs)
        ratio = found["CHEETAH"].seconds / found["2PC"].seconds
        notes["CHEETAH"] = (
            f"{ratio:.2f}x, {row.times_faster}x: {verdict(ratio >= row.times_faster)}"
        )
    for who, (seconds, rounds, size, result) in found.items():
        figures = f"{seconds:8.3f} s {rounds:7.0f} rounds {size / 1e6:9.2f} MB"
        print(f"{name:11}{who:8}{figures}  error {abs(result - true).max():.1e}  {notes[who]}")


def growth(ranks: mpcpack.Parties) -> None:
    for name, size in ("relu", 50_000), ("product", 20_000), ("gelu", 5_000):
        row = ROWS[name]
        small, large = (
            on_ours(ranks, row.work, [torch.randn(count) for _ in row.shapes], runs).seconds
            for count, runs in ((size, 5), (10 * size, 1))
        )
        ratio = large / small
        print(
            f"{name} of ten times {size:,}: {ratio:.1f} times the time, 12: {verdict(ratio <= 12)}"
        )


def peak_of_a_relu() -> float:
    crypten.cryptensor(torch.randn(10**6)).relu()
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def memory(_: mpcpack.Parties) -> None:
    with parties() as fresh:
        peak = max(fresh.run(peak_of_a_relu))
    print(f"a party's peak in a ReLU of a million: {peak:.0f} MB, 500: {verdict(peak < 500)}")


def regression(ranks: mpcpack.Parties) -> None:
    sys.path.append(str(HERE.parent / "launchers"))
    from logistic_regression import load_data, train_encrypted

    features, _, labels, _ = load_data()
    columns = features.chunk(2, dim=1)
    inputs = mpcpack.per_rank(*columns), mpcpack.per_rank(labels[:, None], None), [15, 15]
    start = time.perf_counter()
    ranks.run(train_encrypted, *inputs)
    seconds, cost = time.perf_counter() - start, ranks.cost
    print(
        f"the demo's regression: {cost.rounds:,} rounds, {cost.bytes / 1e6:.0f} MB, {seconds:.1f} s"
        f" here, and by its cost {cost.estimate('wan'):.0f} s more on a wan"
    )


def main(names: list[str]) -> None:
    torch.manual_seed(0)
    others = {work.__name__: work for work in (growth, memory, regression)}
    with parties() as ranks:
        for name in names or [*list(ROWS)[:-2], *others]:
            others[name](ranks) if name in others else compare(ranks, name)


if __name__ == "__main__":
    main(sys.argv[1:])

"""The native engine beside the default one and SPU: two parties, one thread each, shm, no checks.

    python bench/engines.py [ROW ...] [growth] [memory]

SPU needs an environment of its own, which `make bench` makes in .venv-spu; SPU_PYTHON overrides it.
Bytes are both directions together, without a dealer's. Sharing and opening are left out.
"""

import os
import re
import statistics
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
from torch import nn

import mpcpack
from mpcpack.wire.steps import current_steps

HERE = Path(__file__).parent
SPU_PYTHON = os.environ.get("SPU_PYTHON", HERE.parent / ".venv-spu/bin/python")
MOST_ERROR = 0.001
OVER_SPU = 4


class BertLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(768, 768) for _ in range(4))
        self.norm1 = nn.LayerNorm(768)
        self.up, self.down = nn.Linear(768, 3072), nn.Linear(3072, 768)
        self.norm2 = nn.LayerNorm(768)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layers = self.query, self.key, self.value
        q, k, v = (layer(x).view(-1, 12, 64).transpose(0, 1) for layer in layers)
        mixed = (q @ k.transpose(1, 2) / 8).softmax(-1) @ v
        x = self.norm1(x + self.out(mixed.transpose(0, 1).reshape(x.shape)))
        return self.norm2(x + self.down(nn.functional.gelu(self.up(x))))


def conv(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = conv(inputs, outputs, 3, stride)
        self.second = conv(outputs, outputs, 3, 1)
        self.shortcut = conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


class Row(NamedTuple):
    """One function runs on plain tensors for the true result, and on secrets on both engines."""

    title: str
    work: Callable[..., Any]  # or what makes a model
    inputs: Callable[[], list[torch.Tensor]]
    runs: int
    rounds: int | None
    size: float  # bytes for each element, or in all for a model
    over_default: float = 0
    is_model: bool = False


def normal(*shape: int, count: int = 1) -> Callable[[], list[torch.Tensor]]:
    return lambda: [3 * torch.randn(shape) for _ in range(count)]


def decades() -> list[torch.Tensor]:
    return [torch.logspace(-2, 4, 10_000)]


ROWS = {
    "relu-256": Row("ReLU of 256", lambda x: x.relu(), normal(256), 200, 4, 28, 3),
    "relu": Row("ReLU of 1M", lambda x: x.relu(), normal(10**6), 5, 4, 28, 5),
    "product": Row("Product of 1M", lambda x, y: x * y, normal(10**6, count=2), 9, 2, 48),
    "exp": Row("exp of 10k", torch.exp, lambda: [torch.linspace(-20, 10, 10_000)], 15, 20, 500),
    "log": Row("log of 10k", torch.log, decades, 15, 22, 500),
    "reciprocal": Row("Reciprocal of 10k", torch.reciprocal, decades, 15, 26, 500),
    "rsqrt": Row("1/sqrt of 10k", torch.rsqrt, decades, 15, 22, 430),
    "gelu": Row("GELU of 100k", nn.functional.gelu, normal(100_000), 7, 16, 300),
    "softmax": Row("Softmax 128x128", lambda x: x.softmax(-1), normal(128, 128), 21, 60, 250, 3),
    "argmax": Row("argmax of 4,096", torch.argmax, normal(4096), 15, 60, 150),
    "sort": Row("Sort of 4,096", lambda x: torch.sort(x)[0], normal(4096), 5, 320, 2500),
    "bert": Row(
        "BERT-base layer", BertLayer, lambda: [torch.randn(128, 768)], 3, 150, 240e6, 2, True
    ),
    "resnet": Row(
        "ResNet-18", resnet18, lambda: [torch.randn(1, 3, 224, 224)], 3, None, 400e6, 3, True
    ),
}


class Measured(NamedTuple):
    seconds: float
    rounds: int
    size: int
    result: np.ndarray
    first_size: int = 0


def in_party(work: Any, inputs: list[torch.Tensor], runs: int) -> Measured:
    torch.set_num_threads(1)
    if isinstance(work, crypten.nn.Module):
        work.encrypt()
    secrets, ledger = list(map(crypten.cryptensor, inputs)), current_steps("bench").ledger
    seconds, sizes = [], []
    with crypten.no_grad():
        for _ in range(1 + runs):  # a model's first call opens its weights
            crypten.communicator.get().barrier()
            rounds, size, start = ledger.rounds, ledger.sent + ledger.received, time.perf_counter()
            result = work(*secrets)
            seconds.append(time.perf_counter() - start)
            sizes.append(ledger.sent + ledger.received - size)
    spent = statistics.median(seconds[1:]), ledger.rounds - rounds, sizes[-1]
    return Measured(*spent, result.get_plain_text().numpy(), sizes[0])


def parties(engine: str) -> mpcpack.Parties:
    return mpcpack.Parties(2, engine=engine, transport="shm", checks=False, timeout=1800)


def on_engine(engine: str, work: Any, inputs: list[torch.Tensor], runs: int) -> Measured:
    with parties(engine) as ranks:
        return max(ranks.run(in_party, work, inputs, runs), key=lambda each: each.seconds)


def on_spu(name: str, inputs: list[torch.Tensor], runs: int) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        given, taken = Path(folder, "inputs.npz"), Path(folder, "result.npz")
        np.savez(given, *(each.detach().numpy() for each in inputs))
        command = [SPU_PYTHON, HERE / "spu_peer.py", name, given, taken, str(runs)]
        log = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=folder)
        found = re.search(r"send bytes (\d+), recv bytes (\d+), send actions (\d+)", log.stdout)
        sent, received, rounds = map(int, found.groups())
        with np.load(taken) as saved:
            return Measured(float(saved["seconds"]), rounds, sent + received, saved["result"])


def error_of(measured: Measured, true: np.ndarray) -> float:
    """Absolute where the true value is under 1, and relative above."""
    return float((abs(measured.result - true) / np.maximum(abs(true), 1)).max())


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def compare(name: str) -> None:
    row = ROWS[name]
    torch.manual_seed(0)
    inputs = [(each * 2**16).round() / 2**16 for each in row.inputs()]
    plain = row.work().eval() if row.is_model else row.work
    with torch.no_grad():
        true = plain(*inputs).numpy()
    work = mpcpack.convert(plain, *inputs) if row.is_model else plain
    found = {engine: on_engine(engine, work, inputs, row.runs) for engine in ("native", "crypten")}
    if name != "resnet":
        weights = list(plain.parameters()) if row.is_model else []
        found["SPU"] = on_spu(name, inputs + weights, row.runs)

    native, unit = found["native"], 1e6 if row.is_model else inputs[0].numel()
    budget = row.size / 1e6 if row.is_model else row.size
    for engine, measured in found.items():
        size, error = measured.size / unit, error_of(measured, true)
        ratio = measured.seconds / native.seconds
        target = {"SPU": OVER_SPU, "crypten": row.over_default}.get(engine)
        note = f"{ratio:.1f}x" + (f" >= {target}x {verdict(ratio >= target)}" if target else "")
        if engine == "native":
            fits = measured.rounds <= (row.rounds or measured.rounds) and size <= budget
            note = f"budget {row.rounds or '-'}, {budget:g} {verdict(fits and error < MOST_ERROR)}"
            note += f"; first call {measured.first_size / unit:.0f} MB" * row.is_model
        print(
            f"{row.title if engine == 'native' else '':19}{engine:8}{measured.rounds:7,}"
            f"{size:8,.0f} {'MB' if row.is_model else 'B '}{measured.seconds * 1e3:10,.2f} ms"
            f"{error:9.0e}  {note}",
            flush=True,
        )


def growth() -> None:
    for name, work in ("ReLU", ROWS["relu"].work), ("exp", torch.exp), ("square", torch.square):
        small, large = (on_engine("native", work, normal(n)(), 7).seconds for n in (10**5, 10**6))
        ratio = large / small
        print(f"{name} of 1M against 100k: {ratio:.1f}x <= 12x {verdict(ratio <= 12)}", flush=True)


def peak_of_a_comparison() -> float:
    x = crypten.cryptensor(torch.randn(10**7))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak of the resident size

    def kilobytes(field: str) -> int:
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    before = kilobytes("VmRSS")
    x.lt(0)
    return 1024 * (kilobytes("VmHWM") - before) / x.share.nbytes


def memory() -> None:
    with mpcpack.Parties(2, engine="native", checks=False) as ranks:
        ratio = max(ranks.run(peak_of_a_comparison))
    print(f"x < 0 of 10M, memory over its input's: {ratio:.1f}x <= 6x {verdict(ratio <= 6)}")


def main(names: list[str]) -> None:
    others = {"growth": growth, "memory": memory}
    if unknown := set(names) - {*ROWS, *others}:
        sys.exit(f"unknown work {sorted(unknown)}; choose from {[*ROWS, *others]}")
    print(f"{'work':19}{'engine':8}{'rounds':>7}{'bytes':>11}{'time':>13}{'error':>9}  target")
    for name in names or [*ROWS, *others]:
        compare(name) if name in ROWS else others[name]()


if __name__ == "__main__":
    main(sys.argv[1:])

"""The protocols with a dealer beside SPU: two parties, one thread each, shm, no checks.

    python bench/engines.py [ROW ...] [growth] [memory] [--beside CHECKOUT] [--provider TTP]

`--beside` measures another checkout of mpcpack, in its own .venv, with the same options. SPU needs
an environment of its own, which `make bench` makes in .venv-spu; SPU_PYTHON overrides it.
Bytes are both directions together, without a dealer's. Sharing and opening are left out.
"""

import argparse
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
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
    """One function runs on plain tensors for the true result, and on secrets."""

    title: str
    work: Callable[..., Any]  # or what makes a model
    inputs: Callable[[], list[torch.Tensor]]
    runs: int
    is_model: bool = False


def normal(*shape: int, count: int = 1) -> Callable[[], list[torch.Tensor]]:
    return lambda: [3 * torch.randn(shape) for _ in range(count)]


def decades() -> list[torch.Tensor]:
    return [torch.logspace(-2, 4, 10_000)]


ROWS = {
    "relu-256": Row("ReLU of 256", lambda x: x.relu(), normal(256), 500),
    "relu": Row("ReLU of 1M", lambda x: x.relu(), normal(10**6), 5),
    "product": Row("Product of 1M", lambda x, y: x * y, normal(10**6, count=2), 9),
    "matmul": Row("512x512 matmul", lambda x, y: x @ y, normal(512, 512, count=2), 5),
    "exp": Row("exp of 10k", torch.exp, lambda: [torch.linspace(-20, 10, 10_000)], 15),
    "log": Row("log of 10k", torch.log, decades, 15),
    "reciprocal": Row("Reciprocal of 10k", torch.reciprocal, decades, 15),
    "rsqrt": Row("1/sqrt of 10k", torch.rsqrt, decades, 15),
    "gelu": Row("GELU of 100k", nn.functional.gelu, normal(100_000), 7),
    "softmax": Row("Softmax 128x128", lambda x: x.softmax(-1), normal(128, 128), 21),
    "argmax": Row("argmax of 4,096", torch.argmax, normal(4096), 15),
    "sort": Row("Sort of 4,096", lambda x: torch.sort(x)[0], normal(4096), 5),
    "bert": Row("BERT-base layer", BertLayer, lambda: [torch.randn(128, 768)], 3, True),
    "resnet": Row("ResNet-18", resnet18, lambda: [torch.randn(1, 3, 224, 224)], 3, True),
}
NOT_ON_SPU = {"matmul", "resnet"}


class Measured(NamedTuple):
    seconds: float
    rounds: int
    size: int
    result: np.ndarray
    cpu_seconds: float = 0  # of both parties, without a dealer's process


def in_party(work: Any, inputs: list[torch.Tensor], runs: int) -> Measured:
    torch.set_num_threads(1)
    if isinstance(work, crypten.nn.Module):
        work.encrypt()
    secrets, ledger = list(map(crypten.cryptensor, inputs)), current_steps("bench").ledger

    def meters() -> np.ndarray:
        counts = ledger.rounds, ledger.sent + ledger.received
        return np.array([time.perf_counter(), *counts, time.process_time()])

    spent = []
    with crypten.no_grad():
        for _ in range(1 + runs):  # a model's first call opens its weights
            crypten.communicator.get().barrier()
            before = meters()
            result = work(*secrets)
            spent.append(meters() - before)
    seconds, rounds, size, cpu_seconds = np.median(spent[1:], axis=0)
    return Measured(seconds, int(rounds), int(size), result.get_plain_text().numpy(), cpu_seconds)


def on_parties(provider: str, work: Any, inputs: list[torch.Tensor], runs: int) -> Measured:
    options = {"engine": "native", "transport": "shm", "checks": False, "timeout": 1800}
    with mpcpack.Parties(2, provider=provider, **options) as ranks:
        both = ranks.run(in_party, work, inputs, runs)
    slower = max(both, key=lambda each: each.seconds)
    return slower._replace(cpu_seconds=sum(each.cpu_seconds for each in both))


def case(name: str) -> tuple[Any, list[torch.Tensor]]:
    torch.manual_seed(0)
    row = ROWS[name]
    inputs = [(each * 2**16).round() / 2**16 for each in row.inputs()]
    return row.work().eval() if row.is_model else row.work, inputs


def here(provider: str, name: str) -> Measured:
    plain, inputs = case(name)
    work = mpcpack.convert(plain, *inputs) if ROWS[name].is_model else plain
    return on_parties(provider, work, inputs, ROWS[name].runs)


@contextmanager
def elsewhere(checkout: Path, provider: str) -> Iterator[Callable[[str], Measured]]:
    """`here`, as this script gives it under the other checkout's Python."""
    command = [checkout.absolute() / ".venv/bin/python", Path(__file__).absolute(), "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, "--provider", provider], cwd=checkout, **pipes) as other:

        def measure(name: str) -> Measured:
            other.stdin.write(f"{name}\n".encode())
            other.stdin.flush()
            return Measured(*pickle.load(other.stdout))

        pickle.load(other.stdout)  # its imports must not slow the first row
        yield measure


def serve(provider: str) -> None:
    def answer(measured: tuple[Any, ...]) -> None:
        sys.stdout.buffer.write(pickle.dumps(tuple(measured)))
        sys.stdout.flush()

    answer(())
    for line in sys.stdin:
        answer(here(provider, line.strip()))


def on_spu(name: str) -> Measured | None:
    if name in NOT_ON_SPU:
        return None
    plain, inputs = case(name)
    inputs += plain.parameters() if ROWS[name].is_model else []
    with tempfile.TemporaryDirectory() as folder:
        given, taken = Path(folder, "inputs.npz"), Path(folder, "result.npz")
        np.savez(given, *(each.detach().numpy() for each in inputs))
        command = [SPU_PYTHON, HERE / "spu_peer.py", name, given, taken, str(ROWS[name].runs)]
        log = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=folder)
        found = re.search(r"send bytes (\d+), recv bytes (\d+), send actions (\d+)", log.stdout)
        sent, received, rounds = map(int, found.groups())
        with np.load(taken) as saved:
            return Measured(float(saved["seconds"]), rounds, sent + received, saved["result"])


def compare(name: str, sides: dict[str, Callable[[str], Measured | None]]) -> None:
    """An error is absolute where the true value is under 1, and relative above."""
    row, (plain, inputs) = ROWS[name], case(name)
    with torch.no_grad():
        true = plain(*inputs).numpy()
    unit = 1e6 if row.is_model else inputs[0].numel()
    found = {side: measured for side, measure in sides.items() if (measured := measure(name))}
    for side, measured in found.items():
        error = (abs(measured.result - true) / np.maximum(abs(true), 1)).max()
        cpu = f"{measured.cpu_seconds * 1e3:,.2f} ms" if measured.cpu_seconds else ""
        print(
            f"{row.title if side == 'here' else '':19}{side:8}{measured.rounds:7,}"
            f"{measured.size / unit:8,.1f} {'MB' if row.is_model else 'B '}"
            f"{measured.seconds * 1e3:10,.2f} ms{cpu:>13}{error:9.0e}"
            f"{measured.seconds / found['here'].seconds:9.2f}x",
            flush=True,
        )


def growth(provider: str) -> None:
    for name, work in ("ReLU", ROWS["relu"].work), ("exp", torch.exp), ("square", torch.square):
        small, large = (on_parties(provider, work, normal(n)(), 7).seconds for n in (10**5, 10**6))
        print(f"{name} of 1M against 100k: {large / small:.1f}x", flush=True)


def peak_of_a_comparison() -> float:
    x = crypten.cryptensor(torch.randn(10**7))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak of the resident size

    def kilobytes(field: str) -> int:
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    before = kilobytes("VmRSS")
    x.lt(0)
    return 1024 * (kilobytes("VmHWM") - before) / x.share.nbytes


def memory(provider: str) -> None:
    with mpcpack.Parties(2, provider=provider, checks=False) as ranks:
        ratio = max(ranks.run(peak_of_a_comparison))
    print(f"x < 0 of 10M, memory over its input's: {ratio:.1f}x")


def main() -> None:
    others = {"growth": growth, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="ROW", help=", ".join([*ROWS, *others]))
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="in place of SPU")
    parser.add_argument("--provider", default="TFP", help="SPU's dealer is rank 0, as TFP's is")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - {*ROWS, *others}:
        parser.error(f"unknown work {sorted(unknown)}; choose from {[*ROWS, *others]}")
    if options.serve:
        serve(options.provider)
        return
    with ExitStack() as stack:
        sides = {"here": partial(here, options.provider)}
        if options.beside:
            sides["beside"] = stack.enter_context(elsewhere(options.beside, options.provider))
        else:
            sides["SPU"] = on_spu
        print(
            f"{'work':27}{'rounds':>7}{'bytes':>11}{'time':>13}{'CPU':>13}{'error':>9}{'ratio':>10}"
        )
        for name in options.names or [*ROWS, *others]:
            compare(name, sides) if name in ROWS else others[name](options.provider)


if __name__ == "__main__":
    main()

"""Times CrypTen's protocols under mpcpack beside plain CrypTen: two parties, checks off.

python bench/protocols.py [relu] [softmax] [matmul] [resnet]
"""

import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import plain_crypten

THREADS = max(1, len(os.sched_getaffinity(0)) // 2)
RESNET_MEMORY_TARGET = 1.25

# name: (title, timed runs, {transport: target})
ROWS: dict[str, tuple[str, int, dict[str, float]]] = {
    "relu": ("16x16 ReLU", 200, {"gloo": 2.5, "shm": 5}),
    "softmax": ("16x16 softmax", 20, {"gloo": 2.5, "shm": 5}),
    "matmul": ("512x512 secret matmul", 30, {"gloo": 6, "shm": 6}),
    "resnet": ("ResNet-18, one image", 1, {"gloo": 4, "shm": 4}),
}


def resnet18() -> Callable[[Any], Any]:
    """The network with random secret weights, and BatchNorm folded in as torch's export does."""
    import crypten
    import torch

    def conv(inputs: int, outputs: int, size: int, stride: int) -> Any:
        return crypten.nn.Conv2d(inputs, outputs, size, stride, padding=size // 2).encrypt()

    def block(inputs: int, outputs: int) -> Callable[[Any], Any]:
        stride = outputs // inputs
        first, second = conv(inputs, outputs, 3, stride), conv(outputs, outputs, 3, 1)
        shortcut = conv(inputs, outputs, 1, stride) if stride > 1 else lambda x: x
        return lambda x: (second(first(x).relu()) + shortcut(x)).relu()

    torch.manual_seed(0)
    stem = conv(3, 64, 7, 2)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = list(map(block, widths, widths[1:]))
    head = crypten.nn.Linear(512, 1000).encrypt()

    def forward(x: Any) -> Any:
        x = stem(x).relu().max_pool2d(3, stride=2, padding=1)
        for layer in blocks:
            x = layer(x)
        return head(x.mean((2, 3)))

    return forward


def prepare(name: str) -> Callable[[], Any]:
    import crypten
    import torch

    def secret(*shape: int) -> Any:
        return crypten.cryptensor(torch.randn(shape))

    if name == "resnet":
        network, image = resnet18(), secret(1, 3, 224, 224)
        return lambda: network(image)
    if name == "matmul":
        left, right = secret(512, 512), secret(512, 512)
        return lambda: left.matmul(right)
    values = secret(16, 16)
    return values.relu if name == "relu" else lambda: values.softmax(1)


def measure_in_party(name: str) -> tuple[float, int]:
    """The median seconds of a run, and the peak resident bytes of this process."""
    import crypten
    import torch

    torch.set_num_threads(THREADS)
    runs = ROWS[name][1]
    seconds = []
    with crypten.no_grad():
        work = prepare(name)
        for _ in range(runs + runs // 10):
            crypten.communicator.get().barrier()
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return statistics.median(seconds[-runs:]), peak


def worst(results: list[tuple[float, int]]) -> list[float]:
    return [max(column) for column in zip(*results, strict=True)]


def measure_peer(names: list[str]) -> dict[str, list[float]]:
    import crypten

    measure = crypten.mpc.run_multiprocess(world_size=2)(measure_in_party)
    return {name: worst(measure(name)) for name in names}


def measure_ours(name: str, transport: str) -> list[float]:
    import mpcpack

    with mpcpack.Parties(2, checks=False, transport=transport, timeout=900) as parties:
        return worst(parties.run(measure_in_party, name))


def print_row(work: str, peer: str, ours: str, ratio: str, target: str, verdict: str = "") -> None:
    print(f"{work:38}{peer:>14}{ours:>14}{ratio:>8}{target:>10}  {verdict}", flush=True)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(ROWS):
        sys.exit(f"unknown work {sorted(unknown)}; choose from {list(ROWS)}")
    peer = plain_crypten.call(measure_peer, names)
    print(f"Two parties, {THREADS} torch thread(s) each; the slower party's median")
    print_row("work", "plain CrypTen", "mpcpack", "ratio", "target")
    for name in names:
        title, _, targets = ROWS[name]
        peer_seconds, peer_peak = peer[name]
        for transport, target in targets.items():
            seconds, peak = measure_ours(name, transport)
            ratio = peer_seconds / seconds
            times = f"{peer_seconds * 1e3:.2f} ms", f"{seconds * 1e3:.2f} ms"
            verdict = "met" if ratio >= target else "MISSED"
            print_row(f"{title}, {transport}", *times, f"{ratio:.1f}x", f">= {target}x", verdict)
            if name == "resnet":
                ratio, limit = peak / peer_peak, RESNET_MEMORY_TARGET
                peaks = f"{peer_peak / 2**20:.0f} MiB", f"{peak / 2**20:.0f} MiB"
                verdict = "met" if ratio <= limit else "MISSED"
                print_row("  peak memory", *peaks, f"{ratio:.2f}x", f"<= {limit}x", verdict)


if __name__ == "__main__":
    main(sys.argv[1:] or list(ROWS))

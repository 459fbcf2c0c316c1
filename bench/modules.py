"""A BERT-base layer on 128 tokens through `encrypt_module`, beside the converted one.

python bench/modules.py
"""

import statistics
import time

import crypten
import torch
from engines import BertLayer
from measuring import print_ratio, print_row

import mpcpack
from mpcpack.wire.steps import current_steps

TURNS = 7


def in_party(converted: crypten.nn.Module, layer: torch.nn.Module) -> list[tuple[float, int]]:
    """The two take turns, from each one's second call, which opens no weight."""
    torch.set_num_threads(1)
    models, ledger = (converted.encrypt(), mpcpack.encrypt_module(layer)), current_steps("").ledger
    x, calls = crypten.cryptensor(torch.randn(128, 768)), ([], [])
    with crypten.no_grad():
        for _ in range(1 + TURNS):
            for model, own in zip(models, calls, strict=True):
                size, start = ledger.sent + ledger.received, time.perf_counter()
                model(x)
                own.append((time.perf_counter() - start, ledger.sent + ledger.received - size))
    return [(statistics.median(call[0] for call in own[1:]), own[-1][1]) for own in calls]


def main() -> None:
    layer = BertLayer().eval()
    converted = mpcpack.convert(layer, torch.randn(128, 768))
    options = {"transport": "shm", "checks": False}
    seconds, sizes = zip(*mpcpack.launch(in_party, converted, layer, **options)[0], strict=True)
    print_row("", "converted", "own Python")
    print_ratio("Time", *seconds, within=1.15)
    print_row("Bytes", *(f"{size:,}" for size in sizes), f"{sizes[1] / sizes[0]:.2f}x")


if __name__ == "__main__":
    main()

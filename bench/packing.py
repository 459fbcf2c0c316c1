"""A 40 MB tensor through pack_values and unpack_values, beside safetensors' bytes API."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import safetensors.torch
import torch

from mpcpack import pack_values, unpack_values

ELEMENTS = 10_000_000
ROUNDS = 21
SIDES = {
    "safetensors": (lambda tensor: safetensors.torch.save({"x": tensor}), safetensors.torch.load),
    "mpcpack": (pack_values, unpack_values),
}


def round_trip_seconds() -> dict[str, float]:
    tensor = torch.randn(ELEMENTS)
    seconds: dict[str, list[float]] = {side: [] for side in SIDES}
    for _ in range(ROUNDS):
        for side, (pack, unpack) in SIDES.items():
            start = time.perf_counter()
            unpack(pack(tensor))
            seconds[side].append(time.perf_counter() - start)
    assert torch.equal(unpack_values(pack_values(tensor)), tensor)
    return {side: median(times) for side, times in seconds.items()}


def status_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def with_copies(step, argument):
    """The step's result, and the peak memory that it added, in units of the tensor's size."""
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = status_bytes("VmRSS")
    result = step(argument)
    return result, (status_bytes("VmHWM") - before) / (4 * ELEMENTS)


def print_copies() -> None:
    tensor = torch.randn(ELEMENTS)
    for pack, unpack in SIDES.values():
        unpack(pack(torch.ones(1)))
        packed, packing = with_copies(pack, tensor)
        print(packing, with_copies(unpack, packed)[1])


def main() -> None:
    seconds = round_trip_seconds()
    # A fresh process, so that no freed memory is lying around to be reused.
    output = subprocess.check_output([sys.executable, __file__, "--copies"], text=True)
    peer_pack, peer_unpack, our_pack, our_unpack = map(float, output.split())
    peer, ours = seconds["safetensors"], seconds["mpcpack"]
    rows = [
        ("40 MB float32 tensor", "safetensors", "mpcpack", "ratio", "target"),
        (
            "round trip",
            f"{peer * 1e3:.1f} ms",
            f"{ours * 1e3:.1f} ms",
            f"{peer / ours:.2f}x",
            "1.3x",
        ),
        ("copies while packing", f"{peer_pack:.2f}", f"{our_pack:.2f}", "", "1 copy"),
        ("copies while unpacking", f"{peer_unpack:.2f}", f"{our_unpack:.2f}", "", "1 copy"),
    ]
    for name, *cells in rows:
        print(f"{name:<24}" + "".join(f"{cell:>13}" for cell in cells))


if __name__ == "__main__":
    print_copies() if "--copies" in sys.argv else main()

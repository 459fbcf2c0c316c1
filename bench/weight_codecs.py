"""The codecs on distilgpt2's weights: size and error, and how fast Qsgd decodes.

The model comes from Hugging Face (distilbert/distilgpt2, 353 MB), or from a safetensors file named
on the command line.
"""

import pickle
import sys
import time
from statistics import median

import torch
import zstandard
from safetensors.torch import load_file

from mpcpack.weights import BFloat16, Ckks, Int8, Pipeline, Qsgd, Zstd


def load_weights() -> dict[str, torch.Tensor]:
    if len(sys.argv) > 1:
        path = sys.argv[1]
    else:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    # The file also stores causal masks. They are not weights, and would flatter every ratio.
    return {name: t for name, t in load_file(path).items() if not name.endswith(".attn.bias")}


def size_of(weights: dict[str, torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in weights.values())


def ratio_and_error(codec, weights: dict[str, torch.Tensor]) -> tuple[float, float]:
    """Raw size over encoded size, and the error's Euclidean norm relative to the weights'."""
    encoded = codec.encode(weights)
    decoded = codec.decode(encoded)
    error = sum((decoded[name] - t).double().square().sum().item() for name, t in weights.items())
    total = sum(t.double().square().sum().item() for t in weights.values())
    return size_of(weights) / len(encoded), (error / total) ** 0.5


def median_seconds(step) -> float:
    times = []
    for _ in range(31):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return median(times)


def show(name: str, *cells: str) -> None:
    print(f"{name:<56}" + "".join(f"{cell:>11}" for cell in cells))


def main() -> None:
    torch.set_num_threads(1)
    weights = load_weights()
    pickled = pickle.dumps({name: tensor.numpy() for name, tensor in weights.items()})
    peer = size_of(weights) / len(zstandard.compress(pickled))
    del pickled
    ours, error = ratio_and_error(Zstd(), weights)
    assert error == 0

    qsgd = Qsgd(127)
    encoded = qsgd.encode(torch.randn(1_000_000))
    decoding = median_seconds(lambda: qsgd.decode(encoded))

    show("", "peer", "mpcpack", "ratio", "target")
    show(
        "Zstd, beside zstd on a pickle",
        f"{peer:.3f}x",
        f"{ours:.3f}x",
        f"{ours / peer:.2f}",
        "1.18x",
    )
    show("Qsgd, decoding a million values", "", f"{decoding * 1e3:.1f} ms", "", "10 ms")

    print()
    show(f"{size_of(weights) / 1e6:.0f} MB of float32 weights", "smaller by", "error")
    for codec in (
        BFloat16(),
        Pipeline(BFloat16(), Zstd()),
        Int8(),
        Pipeline(Int8(), Zstd()),
        Pipeline(Qsgd(127), Zstd()),
    ):
        ratio, error = ratio_and_error(codec, weights)
        show(repr(codec), f"{ratio:.2f}x", f"{error:.2g}")
    first = next(tensor for tensor in weights.values() if tensor.numel() > 500_000)
    ratio, error = ratio_and_error(Ckks(), {"one matrix": first})
    show("Ckks(), on one matrix", f"1/{1 / ratio:.1f}", f"{error:.2g}")


if __name__ == "__main__":
    main()

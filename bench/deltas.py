"""The size of a real delta, and the memory that 5 GB of weights take.

python bench/deltas.py size     # downloads two 268 MB models from Hugging Face
python bench/deltas.py memory   # needs 14 GB of free disk under TMPDIR
"""

import argparse
import filecmp
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import xxhash
import zstandard

BASE = "distilbert/distilbert-base-uncased"
TUNED = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CHUNK_VALUES = 1_000_000
# 5 GB of float32, in chunks: one tensor of 2 GB and thirty of 100 MB.
CHUNKS = {"embedding.weight": 500} | {f"layer.{index}.weight": 25 for index in range(30)}


def mpcpack(*args):
    """Runs the command and returns its peak resident memory in MB."""
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    command = [sys.executable, "-m", "mpcpack", *map(str, args)]
    pid = os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet)
    _, status, usage = os.wait4(pid, 0)
    if status:
        sys.exit(f"mpcpack {args[0]} {args[1]} failed")
    return usage.ru_maxrss * 1024 / 1e6


def size(folder):
    from huggingface_hub import hf_hub_download

    base, tuned = (Path(hf_hub_download(name, "model.safetensors")) for name in (BASE, TUNED))
    mpcpack("delta", "create", base, tuned, "-o", folder / "delta")
    mpcpack("delta", "apply", base, folder / "delta", "-o", folder / "out")
    assert filecmp.cmp(tuned, folder / "out", shallow=False)
    ours = (folder / "delta").stat().st_size / 1e6

    xored, other = np.fromfile(tuned, np.uint8), np.fromfile(base, np.uint8)
    xored[: len(other)] ^= other[: len(xored)]
    print(f"{'SST-2 delta, against':<24}{'peer MB':>9}{'ours MB':>9}{'ratio':>7}  target")
    for peer, data in (
        ("whole-file XOR", xored),
        ("the same with zstd", zstandard.compress(xored)),
    ):
        theirs = len(data) / 1e6
        print(f"{peer:<24}{theirs:9.1f}{ours:9.1f}{ours / theirs:7.2f}  at most 160 MB")


def write_weights(path, names, prefix, drift):
    """Streams a safetensors file whose values depend only on the tensor, plus `drift`."""
    header, end = {}, 0
    for name in names:
        start, end = end, end + CHUNKS[name] * CHUNK_VALUES * 4
        shape = [CHUNKS[name], CHUNK_VALUES]
        header[prefix + name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    noise = np.random.default_rng(0).standard_normal(CHUNK_VALUES, np.float32) * drift
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            generator = np.random.default_rng(list(name.encode()))
            for _ in range(CHUNKS[name]):
                stream.write(generator.random(CHUNK_VALUES, np.float32) - 0.5 + noise)


def digests(folder):
    found = {}
    for path in folder.iterdir():
        digest = xxhash.xxh3_128()
        with path.open("rb") as stream:
            while block := stream.read(1 << 22):
                digest.update(block)
        found[path.name] = digest.hexdigest()
    return found


def memory(folder):
    if shutil.disk_usage(folder).free < 14e9:
        sys.exit(f"{folder} needs 14 GB of free disk; set TMPDIR")
    base, tuned, delta, out = (folder / name for name in ("base", "tuned", "delta", "out"))
    base.mkdir()
    tuned.mkdir()
    write_weights(base / "model.safetensors", list(CHUNKS), "", 0.0)
    for shard in range(3):
        path = tuned / f"model-{shard + 1}-of-3.safetensors"
        write_weights(path, list(CHUNKS)[shard::3], "backbone.", 1e-3)
    expected = digests(tuned)
    peaks = {"create": mpcpack("delta", "create", base, tuned, "-o", delta)}
    shutil.rmtree(tuned)
    peaks["apply"] = mpcpack("delta", "apply", base, delta, "-o", out)
    assert digests(out) == expected

    weights = sum(CHUNKS.values()) * CHUNK_VALUES * 4 / 1e6
    print(f"{'peak memory':<21}{'weights MB':>12}{'ours MB':>9}{'ratio':>7}  target")
    for step, peak in peaks.items():
        print(f"delta {step:<15}{weights:12.0f}{peak:9.1f}{peak / weights:7.3f}  under 500 MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="?", choices=["memory", "size"])
    only = parser.parse_args().only
    # Memory comes first: Linux counts a parent's peak towards the children that it starts later.
    for part in (memory, size):
        if only in (None, part.__name__):
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))

import json
import tracemalloc

import pytest
import torch
from safetensors.torch import save

from mpcpack.weights import apply_delta, create_delta


def weights(*names, shape=(40, 50)):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name in names}


def unmatched_tensors(report):
    return {part.tensor: part.size for part in report.unmatched if part.tensor}


@pytest.mark.parametrize(
    ("old", "new"), [("", "bert."), ("bert.", ""), ("model.", "net.encoder."), ("a_", "b/")]
)
def test_names_alone_match_across_a_changed_prefix(round_trip, old, new):
    names = ["fc.weight", "block.fc.weight", "block.0.bias", "block.1.bias"]
    tensors = weights(*names, "pooler", "head", shape=(10, 3))  # too few values to correlate
    base = {old + name: tensors[name] for name in names} | {"pooler.bias": tensors["pooler"]}
    tuned = {new + name: tensors[name] + 1 for name in names} | {"head.bias": tensors["head"]}
    assert unmatched_tensors(round_trip(save(base), save(tuned))) == {"head.bias": 120}


def test_tensors_are_found_in_whichever_shard_holds_them(round_trip):
    tensors = weights(*"abcdef", "head")

    def shard(names, prefix=""):
        return save({prefix + name: tensors[name] for name in names})

    report = round_trip(
        {"1-of-2.safetensors": shard("abc"), "2-of-2.safetensors": shard("def")},
        {"x": shard("af", "m."), "y": shard("bcde", "m."), "3-of-3.safetensors": shard(["head"])},
    )
    assert unmatched_tensors(report) == {"head": 8000}
    assert report.delta_bytes < 8000 + 2000


def test_parts_of_a_pipeline_that_repeat_names_keep_to_their_own_folder(round_trip):
    tree = {part: {"model": save({"w": value})} for part, value in weights("text", "image").items()}
    report = round_trip(tree, tree)
    assert not report.unmatched
    assert report.delta_bytes < 1000


def test_renamed_and_untied_tensors_are_found_by_their_values(round_trip):
    base = weights("norm.gamma", "embedding", "other")
    tuned = {
        "norm.weight": base["norm.gamma"] + 0.01 * base["other"],
        "embedding": base["embedding"],
        "lm_head": base["embedding"].clone(),
        "fresh": base["other"].flip(0),
    }
    assert unmatched_tensors(round_trip(save(base), save(tuned))) == {"fresh": 8000}


def test_only_the_new_rows_of_a_grown_embedding_are_readable(round_trip):
    grown = weights("embedding", shape=(43, 50))["embedding"]
    report = round_trip(save({"embedding": grown[:40]}), save({"embedding": grown}))
    assert unmatched_tensors(report) == {"embedding": 3 * 50 * 4}


@pytest.mark.parametrize("old", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("new", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_the_base_is_rounded_to_the_tuned_type_as_torch_rounds(round_trip, old, new):
    base = weights("w", shape=(20_000,))["w"].to(old)
    base[:5] = torch.tensor([torch.nan, torch.inf, -3e38, 1e-40, -0.0])
    assert round_trip(save({"w": base}), save({"w": base.to(new)})).delta_bytes < 700


def test_scalar_empty_and_integer_tensors_come_back(round_trip):
    base = {"s": torch.tensor(1.0), "e": torch.zeros(0, 3), "i": torch.arange(900)}
    tuned = base | {"i": torch.arange(900).int(), "b": torch.ones(3, dtype=torch.bool)}
    assert unmatched_tensors(round_trip(save(base), save(tuned))) == {"b": 3}


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [2], "data_offsets": [4, 12]},  # overlaps
        {"dtype": "F32", "shape": [9], "data_offsets": [8, 44]},  # truncated
        {"dtype": "F16", "shape": [2], "data_offsets": [8, 11]},
        {"dtype": "F32", "shape": [1], "data_offsets": [12, 16]},  # leaves a gap
        {"dtype": "F32", "shape": None, "data_offsets": [8, 12]},
        7,
    ],
)
def test_malformed_safetensors_still_come_back(round_trip, entry):
    header = {"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, "b": entry}
    text = json.dumps(header).encode()
    tuned = len(text).to_bytes(8, "little") + text + bytes(range(20))
    assert round_trip(save(weights("a", "b", shape=(2,))), tuned).tuned_bytes == len(tuned)


def test_memory_does_not_grow_with_a_tensor(tmp_path, write):
    size = 48 << 20
    base = write("base", save({"w": torch.ones(size // 4)}))
    tracemalloc.start()
    try:
        create_delta(base, base, tmp_path / "delta")
        apply_delta(base, tmp_path / "delta", tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 2

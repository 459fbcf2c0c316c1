"""The weighted average of packed models, taken without decrypting them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from mpcpack.errors import PackError, blaming
from mpcpack.packing.values import document_kind, pack_document, unpack_document
from mpcpack.weights import chain, ckks
from mpcpack.weights.lossless import Zstd
from mpcpack.weights.tree import Position, Tree, dtype_name, is_dense, map_values, tensor_view

# Stages that an average may pass through while the values are encrypted.
_LINEAR = {"noise", "bfloat16", "ckks"}


def average(
    packed: Iterable[bytes], weights: Iterable[float] | None = None, *, key: Any = None
) -> bytes:
    """Averages results of `pack_model`, `encode` or `pack_values` into bytes of the same kind.

    `weights`, such as each party's number of samples, are scaled to sum to 1. What `Ckks`
    encrypted stays encrypted, and `key` is then its public key.
    """
    if isinstance(packed, bytes | bytearray | memoryview):
        raise TypeError("Expected a list with each party's packed bytes, not one party's bytes.")
    packed = list(packed)
    fractions = _fractions(weights, len(packed))
    kind = document_kind(packed[0])
    if kind not in ("model", "values", chain.KIND):
        raise PackError(
            f"Cannot average packed {kind[:40]!r}. Pass results of pack_model() or codec.encode()."
        )
    documents = [unpack_document(one, kind) for one in packed]
    with blaming("One party's packed value"):
        if kind == chain.KIND:
            return pack_document(kind, _merge_encoded(documents, fractions, key))
        encoded = [each.pop("weights") for each in documents if kind == "model" and each["encoded"]]
        merged = _merge(documents, fractions)
        if encoded:
            merged["weights"] = _merge_encoded(encoded, fractions, key)
        return pack_document(kind, merged)


def _fractions(weights: Iterable[float] | None, count: int) -> list[float]:
    if count == 0:
        raise ValueError("There is nothing to average: the list is empty.")
    given = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(given) != count:
        raise ValueError(f"Got {len(given)} weights for {count} parties.")
    if not all(0 <= weight < math.inf for weight in given) or not any(given):
        raise ValueError(f"Weights must be finite, not negative and not all zero; got {given}.")
    total = math.fsum(given)
    return [weight / total for weight in given]


def _differ(place: Position, difference: str) -> PackError:
    return PackError(
        f"The parties' bytes differ in {difference}{f' at {place}' if place.path else ''}. "
        "They must pack the same architecture with the same codec."
    )


def _merge(parties: list[Any], fractions: list[float]) -> Any:
    """Averages tensors, and requires everything else to be the same for all parties."""
    first, *others = ({at.path: value for value, at in Tree(data).leaves()} for data in parties)
    if paths := [path for other in others for path in other.keys() ^ first.keys()]:
        raise _differ(Position(paths[0]), "structure")
    return map_values(
        lambda value, at: _mean([value, *(other[at.path] for other in others)], fractions, at),
        parties[0],
    )


def _mean(values: list[Any], fractions: list[float], place: Position) -> Any:
    first = values[0]
    if any(type(value) is not type(first) for value in values):
        raise _differ(place, "structure")
    if isinstance(first, np.ndarray) and tensor_view(first) is not None:
        return _mean(list(map(tensor_view, values)), fractions, place).numpy()
    if not is_dense(first):
        if len({pack_document("value", value) for value in values}) > 1:
            raise _differ(place, "a value that is not a weight")
        return first
    forms = dict.fromkeys(f"{dtype_name(tensor)}{list(tensor.shape)}" for tensor in values)
    if len(forms) > 1:
        raise _differ(place, f"shape or dtype ({' and '.join(forms)})")
    if all(torch.equal(tensor, first) for tensor in values[1:]):
        return first
    wide = torch.complex128 if first.is_complex() else torch.float64
    mean = torch.zeros(first.shape, dtype=wide)
    for tensor, fraction in zip(values, fractions, strict=True):
        if fraction:
            mean.add_(tensor.detach().to(wide), alpha=fraction)
    if not (first.is_floating_point() or first.is_complex()):
        mean.round_()
    return mean.to(first.dtype).requires_grad_(first.requires_grad)


def _merge_encoded(chains: list[Any], fractions: list[float], key: Any) -> Any:
    """Undoes every stage after Ckks, or every stage if there is no Ckks, then averages."""
    sealed, opened = [], []
    for encoded in chains:
        receiver = chain.Receiver(encoded, key)
        cut = receiver.names.index("ckks") + 1 if "ckks" in receiver.names else 0
        if not set(receiver.names[:cut]) <= _LINEAR:
            raise PackError(
                "Cannot average through a codec of your own that comes before Ckks, since it "
                "may not be linear. Put it after Ckks."
            )
        sealed.append([stage for stage in receiver.stages[:cut] if stage[0] != "noise"])
        opened.append(receiver.undo(cut).build())

    stages = sealed[0]
    if any(bool(other) != bool(stages) or other[:-1] != stages[:-1] for other in sealed):
        raise _differ(Position(), "their codecs")
    if stages:
        notes = [other[-1][1] for other in sealed]
        stages[-1] = "ckks", ckks.average_notes(notes, fractions, receiver)
    tree = Tree(_merge(opened, fractions))
    # Only the lossless stage is applied again: rounding the average would add to its error.
    if "zstd" in receiver.names:
        stages.append(("zstd", Zstd()._encode(tree)))
    return {**chains[0], "stages": stages, "data": tree.build()}

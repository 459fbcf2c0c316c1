"""Files with a valid checksum and a mutated structure: each is read or refused, and cheaply."""

import copy
import math
import random
import resource
import time
import warnings
from contextlib import contextmanager
from operator import is_

import crypten
import onnx
import onnx.parser
import psutil
import pytest
import torch
from click.testing import CliRunner
from google.protobuf.message import Message
from torch import nn

import mpcpack
from mpcpack import ConversionError, PackError, cli
from mpcpack.packing.values import document_kind, pack_document, unpack_document
from mpcpack.weights import Int8

MOST_SECONDS, MOST_BYTES = 2, 200 * 2**20
NUMBERS = [0, 1, 2, 3, 7, 13, -1, -5, 64, 2**14, 2**27, 2**31 - 1]
VALUES = [
    *NUMBERS,
    *(2**70, 0.5, math.nan, None, True, "", "x", "plain", "shares", "binary", "onnx", b"\xff"),
    *([], {}, (), [[]], [2**14, 2**14], ["shares", 0], ["models", 0], ["tensor", "x"]),
    *(torch.ones(2), torch.ones(2, 2, dtype=torch.int64), torch.zeros(0), torch.eye(2).to_sparse()),
]
SIZES = pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])

OLD_ONNX = """<ir_version: 3, opset_import: ["": 8]>
    m (float[1,1,2,2] x) => (float[1,A] y) <float[1,1,1,1] w = {2}, float[1] b = {1}> {
        c = Conv <kernel_shape = [1, 1]> (x, w, b)
        u = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 2.0]> (c)
        p = PRelu(u, b)
        s = Slice <starts = [0], ends = [2], axes = [2]> (p)
        f = Flatten(s)
        y = Softmax(f)
    }"""
BRANCHING_ONNX = """<ir_version: 9, opset_import: ["": 18, "local": 1]>
    m (float[N] x) => (float[N] y) <int64 two = {2}> {
        size = Size(x)
        small = Less(size, two)
        like = CastLike(two, x)
        y = If(small) <
            then_branch = a () => (float[N] z) <float[1] w = {3}> { z = Mul(x, w) },
            else_branch = b () => (float[N] z) { z = local.Twice(like) }>
    }
    <domain: "local", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }"""


def mutate_values(document, rng):
    places, containers = [], [document]
    for container in containers:
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    graphs = [place for place in places if place[1] == "graph" and type(place[0]["graph"]) is bytes]
    (container, key), (other, other_key) = rng.choices(places, k=2)
    if graphs and rng.random() < 0.25:
        container, key = rng.choice(graphs)
        container[key] = mutated_onnx(container[key], rng)
    elif (how := rng.random()) < 0.2:
        del container[key]
    else:
        container[key] = copy.deepcopy(other[other_key] if how < 0.4 else rng.choice(VALUES))


def mutated_document(packed, rng):
    kind = document_kind(packed)
    document = unpack_document(packed, kind)
    mutate_values(document, rng)
    return pack_document(kind, document)


def mutated_onnx(data, rng):
    if rng.random() < 0.3:
        changed = bytearray(data)
        changed[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(changed)
    model = onnx.load_from_string(data)
    fields, messages = [], [model]
    for message in messages:
        for field, value in message.ListFields():
            repeated = not isinstance(value, Message | str | bytes | int | float)
            items = list(value) if repeated else [value]
            fields.append((message, field, items, repeated))
            messages += items if field.message_type else []
    names = [item for *_, items, _ in fields for item in items if isinstance(item, str)]
    for message, field, items, repeated in rng.sample(fields, rng.choice([1, 1, 2])):
        place, how = rng.randrange(len(items)), rng.random()
        if field.message_type:
            new = copy.deepcopy(rng.choice(items))
        elif field.enum_type:
            new = rng.choice(field.enum_type.values).number
        else:
            new = rng.choice({str: names, bytes: [b"", b"\xff"]}.get(type(items[0]), NUMBERS))
        items[place : place + 1] = [] if how < 0.3 else [new] if how < 0.9 else [new, items[place]]
        items = copy.deepcopy(items)
        message.ClearField(field.name)
        if repeated:
            getattr(message, field.name).extend(items)
        elif items and not field.message_type:
            setattr(message, field.name, items[0])
    return model.SerializeToString()


def cap_memory():
    """For the rest of this process, which is a rank of its own."""
    warnings.simplefilter("ignore")
    limit = psutil.Process().memory_info().vms + 4 * MOST_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


@contextmanager
def attempt(seed, outcomes, *refusals):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    started, before = time.thread_time(), peak()
    try:
        yield
        outcomes.append("read")
    except refusals as error:
        assert "allocate" not in str(error) and "bad_alloc" not in str(error), seed
        outcomes.append(str(error))
    except Exception as error:
        error.add_note(f"with seed {seed}")
        raise
    assert time.thread_time() - started < MOST_SECONDS, seed
    assert peak() - before < MOST_BYTES, seed


def assert_mixed(outcomes):
    assert 0.03 < outcomes.count("read") / len(outcomes) < 0.8


def command(*args):
    """Raises the error that the command printed. Any other exception is a raw traceback."""
    result = CliRunner().invoke(cli.main, list(map(str, args)), catch_exceptions=False)
    if result.exit_code:
        raise PackError(result.output)


def torch_model():
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU(), nn.LayerNorm(4), nn.Dropout()
    return nn.Sequential(*layers).eval()


def crypten_model():
    return crypten.nn.Sequential(crypten.nn.Linear(3, 2), crypten.nn.BatchNorm1d(2))


@SIZES
def test_mutated_onnx_files_convert_or_are_refused(count, tmp_path):
    def fuzz(originals):
        cap_memory()
        outcomes, file = [], tmp_path / "model.onnx"
        for seed in range(count):
            file.write_bytes(mutated_onnx(originals[seed % len(originals)], random.Random(seed)))
            with attempt(seed, outcomes, ConversionError):
                mpcpack.unpack_model(mpcpack.pack_model(file))
            if seed % 5 == 0:
                with attempt(seed, [], PackError):
                    command("convert", file)
        return outcomes

    texts = OLD_ONNX, BRANCHING_ONNX
    originals = [onnx.parser.parse_model(text).SerializeToString() for text in texts]
    originals.append(mpcpack.utils.pytorch_to_onnx(torch_model(), torch.ones(2, 3)))
    assert_mixed(*mpcpack.launch(fuzz, originals, world_size=1, timeout=count))


@SIZES
def test_mutated_models_unpack_or_are_refused(count, tmp_path):
    def fuzz(originals):
        cap_memory()
        outcomes, file = [], tmp_path / "model.mpcpack"
        for seed in range(count):
            packed = mutated_document(originals[seed % len(originals)], random.Random(seed))
            file.write_bytes(packed)
            with attempt(seed, outcomes, PackError):
                mpcpack.unpack_model(packed)
            with attempt(seed, [], PackError):
                command("inspect", file)
        return outcomes

    originals = [
        mpcpack.pack_model(torch_model(), torch.ones(2, 3)),
        mpcpack.pack_model(crypten_model(), codec=Int8()),
        mpcpack.pack_model(onnx.parser.parse_model(BRANCHING_ONNX)),
    ]
    assert_mixed(*mpcpack.launch(fuzz, originals, world_size=1, timeout=count))


@SIZES
def test_mutated_shares_load_on_all_parties_or_change_nothing(count, tmp_path):
    def fuzz(converted):
        rank, x = crypten.communicator.get().get_rank(), crypten.cryptensor(torch.ones(2))
        models = [crypten_model().encrypt(), converted.encrypt()]
        mpcpack.save_shares({"x": [x, (x * 2, 3)], "models": models}, tmp_path)
        file = tmp_path / f"rank-{rank}.shares"
        original, outcomes = file.read_bytes(), []
        cap_memory()
        for seed in range(count):
            is_mutated = rank == 1 or seed % 3 == 0
            file.write_bytes(
                mutated_document(original, random.Random(seed)) if is_mutated else original
            )
            held = [tensor._tensor for tensor in models[0].parameters()]
            with attempt(seed, outcomes, PackError, TypeError):
                mpcpack.load_shares(tmp_path, models if seed % 2 else None)
            if outcomes[-1] != "read":
                assert all(map(is_, held, (t._tensor for t in models[0].parameters())))
            with attempt(seed, [], PackError):
                command("inspect", file)
        assert x.get_plain_text().tolist() == [1, 1]
        return outcomes

    converted = mpcpack.convert(torch_model(), torch.ones(2, 3))
    first, second = mpcpack.launch(fuzz, converted, timeout=count)
    assert first == second
    assert_mixed(first)

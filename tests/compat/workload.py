"""Runs many CrypTen operations under fixed seeds and prints digests of everything they leave.

`test_speedups.py` runs this script with the speed-ups on and off and compares the two outputs.
"""

import hashlib
import json
import os
import sys
from contextlib import suppress

import crypten
import torch
from crypten.config import cfg
from crypten.mpc.context import run_multiprocess

from mpcpack.compat import active_patches, keystreams

SETTINGS = {
    "1 party": (1, {}),
    "2 parties": (2, {}),
    "3 parties": (3, {}),
    "2 parties, TTP": (2, {"mpc.provider": "TTP"}),
    "3 parties, TTP": (3, {"mpc.provider": "TTP"}),
    "3 parties, replicated": (3, {"mpc.protocol": "replicated"}),
}


def secret(*shape, **options):
    return crypten.cryptensor(torch.randn(shape), **options)


def binary(*shape):
    return crypten.cryptensor(torch.randint(-999, 999, shape), ptype=crypten.mpc.binary)._tensor


def in_place():
    x = secret(4, 3)
    view = x[1]
    x *= secret(3)
    x += 0.5
    x.div_(3)
    return x, view


def with_itself():
    x = secret(5)
    return x * x, x + x, x - x, x


def training_step():
    layers = crypten.nn.Conv2d(2, 3, 2), crypten.nn.ReLU(), crypten.nn.Flatten()
    model = crypten.nn.Sequential(*layers, crypten.nn.Linear(12, 2)).encrypt()
    crypten.nn.MSELoss()(model(secret(2, 2, 3, 3)), secret(2, 2)).backward()
    return [parameter.grad for parameter in model.parameters()]


def after_refusals():
    if not crypten.mpc.ttp_required():  # CrypTen's own dealer exits on an error
        for op, shape in ("mul", (4,)), ("matmul", (2, 3)), ("conv1d", (1, 2, 9)):
            with suppress(RuntimeError):
                getattr(secret(1, 2, 3), op)(secret(*shape))
    return secret(3) * secret(3)


def overridden(operation, **settings):
    with cfg.temp_override({name.replace("__", "."): value for name, value in settings.items()}):
        return operation()


OPERATIONS = {
    "sums": lambda: (secret(3, 1) + secret(4), secret(4, 3).t() - secret(3, 4), 2 - secret(3)),
    "public": lambda: (secret(3) * 1.5, secret(3, 1) * torch.randn(4), secret(3) * 7 / 2.5),
    "broadcast product": lambda: secret(3, 1, 2) * secret(4, 1),
    # Under the replicated protocol, on CrypTen's own communicator, this one needs a repair.
    "transposed product": lambda: secret(3, 4).t() * secret(3, 4).t(),
    "scalars": lambda: (secret() * secret(), secret().square(), secret().relu()),
    "empty": lambda: (secret(0, 3) * secret(0, 3), secret(2, 0).matmul(secret(0, 3))),
    "after refusals": after_refusals,
    "in place": in_place,
    "with itself": with_itself,
    "long masks": lambda: secret(70001).square(),
    "mixed precisions": lambda: (secret(3, precision=20) * secret(3), (secret(3) > 0) * secret(3)),
    "vectors": lambda: (secret(5) @ secret(5), secret(2, 5) @ secret(5), secret(5) @ secret(5, 2)),
    "matmul": lambda: (secret(50, 700) @ secret(700, 49), secret(50, 700) @ torch.randn(700, 49)),
    "batched matmul": lambda: secret(2, 1, 48, 700) @ secret(2, 48, 700).transpose(1, 2),
    "conv1d": lambda: secret(2, 32, 750).conv1d(secret(50, 32, 3), stride=2, dilation=2),
    "conv2d": lambda: secret(1, 32, 19, 18).conv2d(secret(100, 16, 3, 2), padding=1, groups=2),
    "conv2d, same": lambda: secret(1, 2, 4, 4).conv2d(secret(2, 2, 3, 3), padding="same"),
    "transposed conv": lambda: secret(1, 50, 9, 9).conv_transpose2d(secret(50, 50, 3, 3), stride=2),
    "comparisons": lambda: (secret(4, 3).t() > secret(4), secret(3) == secret(3)),
    "gates": lambda: (binary(3) & binary(2, 3), binary(2, 3) & binary(3), binary(3) | binary(3)),
    "adder": lambda: (binary(3) + binary(3), binary(3) + 5, binary(3).le(binary(3))),
    "conversions": lambda: secret(2).to(crypten.mpc.binary).to(crypten.mpc.arithmetic),
    "random": lambda: crypten.rand(3),
    "exp": lambda: secret(3).exp(),
    "pooling": lambda: secret(1, 1, 4, 4).avg_pool2d(2),
}
# These take hundreds of rounds, or only work with two parties.
TWO_PARTY_OPERATIONS = {
    "training": training_step,
    "softmax": lambda: secret(3, 4).softmax(1),
    "sigmoid": lambda: secret(3).sigmoid(),
    "active security": lambda: overridden(lambda: secret(3) * secret(3), mpc__active_security=True),
    "validation": lambda: overridden(lambda: secret(3).mul(2.5), debug__validation_mode=True),
}

# Each product costs three parties several more rounds, so they run the rest only with --full.
THREE_PARTY_SAMPLE = ("public", "transposed product", "scalars", "conv2d", "after refusals")


def digest(*tensors):
    parts = [repr(tensor.shape).encode() + tensor.numpy().tobytes() for tensor in tensors]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def log_messages(communicator, log):
    def logging(name, send):
        def logged(payload, *args, **kwargs):
            log.append([name, digest(*payload) if isinstance(payload, list) else digest(payload)])
            return send(payload, *args, **kwargs)

        return logged

    for name in ("all_reduce", "reduce", "gather", "send", "isend"):
        setattr(communicator, name, logging(name, getattr(communicator, name)))


def party(operations):
    torch.set_num_threads(1)
    communicator = crypten.communicator.get()
    rank = communicator.get_rank()
    with cfg.temp_override({"debug.debug_mode": True}):
        crypten.manual_seed(10 + rank, 20 + rank, 30)
    streams = list(keystreams.Keys.current.streams.values())
    if crypten.mpc.ttp_required():
        streams.append(crypten.mpc.provider.ttp_provider.TTPClient.get().generator)
    report, messages = {}, []
    log_messages(communicator, messages)
    for name, operation in operations.items():
        results = operation()
        results = results if isinstance(results, tuple | list) else [results]
        report[name] = {
            "shares": digest(*(result.share for result in results)),
            "scales": [result.encoder.scale for result in results],
            "streams": [stream.position for stream in streams],
            "messages": hashlib.sha256(repr(messages).encode()).hexdigest()[:16],
        }
    return report


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # The dealer takes no seed, so its keys are made to follow torch's.
    keystreams.new_key = lambda: torch.randint(256, (16,), dtype=torch.uint8).numpy().tobytes()
    reports = {}
    for name, (world_size, settings) in SETTINGS.items():
        operations = OPERATIONS | (TWO_PARTY_OPERATIONS if name == "2 parties" else {})
        if world_size == 3 and "--full" not in sys.argv:
            operations = {key: operations[key] for key in THREE_PARTY_SAMPLE}
        torch.manual_seed(0)  # forked ranks draw their inputs from this
        with cfg.temp_override(settings):
            reports[name] = run_multiprocess(world_size)(party)(operations)[:world_size]
    speed_ups = [patch.name for patch in active_patches() if patch.kind == "speed-up"]
    json.dump({"speed-ups": speed_ups, "reports": reports}, sys.stdout)


if __name__ == "__main__":
    main()

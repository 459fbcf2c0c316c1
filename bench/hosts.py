"""Times a job on a roster, over TLS, beside the same job under `launch`, on gloo.

python bench/hosts.py [rounds] [resnet]

Both have two parties and a dealer on loopback, the native engine, and step checks on.
"""

import os
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import engines
from measuring import print_ratio, print_row

import mpcpack
from mpcpack.runtime.hosts.tls import keys

TARGET = 1.3
THREADS = max(1, len(os.sched_getaffinity(0)) // 2)
MEMBERS = {"alice": "[[party]]", "bob": "[[party]]", "carol": "[dealer]"}
# name: (title, turns)
ROWS = {"rounds": ("1,000 small products", 11), "resnet": ("ResNet-18, one image", 5)}


def timed(name: str) -> float:
    import crypten
    import torch

    torch.set_num_threads(THREADS)
    with crypten.no_grad():
        if name == "resnet":
            model, (image,) = engines.case(name)
            converted = mpcpack.convert(model, image).encrypt()
            work, repeats = partial(converted, crypten.cryptensor(image)), 1
        else:
            work, repeats = crypten.cryptensor(torch.rand(16)).square, 1000
        crypten.communicator.get().barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return time.perf_counter() - start


def reserve_port(cleanup: ExitStack) -> int:
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def main(names: list[str]) -> None:
    if unknown := set(names) - set(ROWS):
        sys.exit(f"unknown work {sorted(unknown)}; choose from {list(ROWS)}")
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        hosts = cleanup.enter_context(ThreadPoolExecutor(len(MEMBERS)))
        roster = folder / "roster.toml"
        own_keys = [keys.generate(str(folder / member))[0] for member in MEMBERS]
        roster.write_text(
            "".join(
                f'{table}\nname = "{member}"\ncertificate = "{member}.crt"\n'
                f'address = "127.0.0.1:{reserve_port(cleanup)}"\n'
                for member, table in MEMBERS.items()
            )
        )

        def on_gloo(name: str) -> float:
            return max(mpcpack.launch(timed, name, check_overflow=False))

        def on_tls(name: str) -> float:
            times = hosts.map(
                lambda key: mpcpack.join(timed, name, roster=roster, key=key), own_keys
            )
            return max(list(times)[:2])

        print_row("work", "gloo", "TLS", "ratio", "target")
        for name in names:
            title, count = ROWS[name]
            turns = [(on_gloo(name), on_tls(name)) for _ in range(count)]
            # A shared machine changes speed between turns, so the ratios are compared.
            middle = sorted(turns, key=lambda turn: turn[1] / turn[0])[count // 2]
            print_ratio(title, *middle, within=TARGET)


if __name__ == "__main__":
    main(sys.argv[1:] or list(ROWS))

"""Times mpcpack's launcher beside CrypTen's, a bare pipe and a bare interpreter."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import plain_crypten
from measuring import median_seconds, print_ratio, print_row

GIBIBYTE = 2**30
IMPORT_PLAIN = "import plain_crypten; plain_crypten.import_crypten(); print(flush=True)"
FIRST_RESULT = """
import crypten
import torch
import mpcpack
def job():
    return crypten.cryptensor(torch.ones(2)).get_plain_text()
print(mpcpack.launch(job), flush=True)
"""


def nothing() -> None:
    pass


def empty_job_on_crypten() -> float:
    import crypten

    return median_seconds(crypten.mpc.run_multiprocess(world_size=2)(nothing), 15)


def bare_pipe() -> float:
    """A forked child fills a gibibyte and writes it to a pipe; its parent reads it into memory."""
    start = time.perf_counter()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        with open(writer, "wb") as stream:
            stream.write(b"\x01" * GIBIBYTE)
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as stream:
        assert len(stream.read(GIBIBYTE)) == GIBIBYTE
    seconds = time.perf_counter() - start
    os.waitpid(child, 0)
    return seconds


def gibibyte_from_rank_zero() -> object:
    import crypten
    import torch

    is_first = crypten.communicator.get().get_rank() == 0
    return torch.ones(GIBIBYTE, dtype=torch.uint8) if is_first else None


def seconds_to_first_line(code: str, environment: dict[str, str] | None) -> float:
    start = time.perf_counter()
    command, folder = [sys.executable, "-c", code], Path(__file__).parent
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        return time.perf_counter() - start


def side_by_side(ours: str, peers: str, repeats: int) -> tuple[float, float]:
    """Medians for the peer and for mpcpack, taken in turns."""
    turns = [
        (
            seconds_to_first_line(peers, plain_crypten.environment()),
            seconds_to_first_line(ours, None),
        )
        for _ in range(repeats)
    ]
    peer, own = map(statistics.median, zip(*turns, strict=True))
    return peer, own


def main() -> None:
    import mpcpack

    print_row("work", "peer", "mpcpack", "ratio", "target")
    pipe = statistics.median(bare_pipe() for _ in range(3))
    crypten_job = plain_crypten.call(empty_job_on_crypten)
    with mpcpack.Parties(2, checks=False) as parties:
        warm = median_seconds(lambda: parties.run(nothing), 1000)
        large = median_seconds(lambda: parties.run(gibibyte_from_rank_zero), 3)
    fresh = median_seconds(lambda: mpcpack.launch(nothing), 15)
    print_ratio("empty job, warm; run_multiprocess", crypten_job, warm, faster=80)
    print_row("empty job, fresh processes", "", f"{fresh * 1e3:.2f} ms")
    print_ratio("1 GiB result; a bare pipe", pipe, large, within=3)
    cold = side_by_side(FIRST_RESULT, IMPORT_PLAIN, 5)
    print_ratio("cold start to a result; import crypten", *cold, within=1.3)
    without, with_hook = side_by_side("print()", "print()", 101)
    cells = (f"{seconds * 1e3:.2f} ms" for seconds in (without, with_hook, with_hook - without))
    print_row("Python's start-up; hook off", *cells, "< 5 ms")


if __name__ == "__main__":
    main()

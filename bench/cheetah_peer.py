"""CHEETAH's side of two_party.py. It runs in SPU's environment, which has neither torch nor us.

    python bench/cheetah_peer.py NAME INPUTS.npz RESULT.npz RUNS

Two parties in threads, on a 64-bit ring with 16 fractional bits. The first run holds the set-up
and is not timed. SPU logs each run's traffic on standard output.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import erf
from spu import api, libspu
from spu.utils import frontend


def gelu(x):
    """Fitted by hand: x/2 and a quartic in |x| within 3 of zero, and a ReLU outside."""
    grid = np.linspace(0, 3, 1000)
    a, b, c, d, e = map(float, np.polyfit(grid, grid / 2 * erf(grid / 2**0.5), 4))
    size, square = jnp.abs(x), jnp.square(x)
    fitted = a * jnp.square(square) + b * (square * size) + c * square + d * size + e
    return x * 0.5 + jnp.where(size < 3, fitted, size * 0.5)


def softmax(x):
    terms = jnp.exp(x - x.max(-1, keepdims=True))
    return terms * (1 / terms.sum(-1, keepdims=True))  # jax.nn.softmax divides every term


FUNCTIONS = {
    "relu": jax.nn.relu,
    "gelu": gelu,
    "softmax": softmax,
    "product": jnp.multiply,
    "matmul": jnp.matmul,
}


def main(name, inputs_file, result_file, runs):
    inputs = list(np.load(inputs_file).values())
    config = libspu.RuntimeConfig(libspu.ProtocolKind.CHEETAH, libspu.FieldType.FM64, 16)
    config.max_concurrency = 1
    secret, names = libspu.Visibility.VIS_SECRET, [f"in{i}" for i in range(len(inputs))]
    kinds = [secret] * len(names)
    program, _ = frontend.compile(
        frontend.Kind.JAX, FUNCTIONS[name], inputs, {}, names, kinds, lambda _: ["y"]
    )
    io = api.Io(2, config)
    shares = [io.make_shares(each, secret) for each in inputs]
    links = libspu.link.Desc()
    links.recv_timeout_ms = 600_000
    for rank in range(2):
        links.add_party(f"party {rank}", f"thread {rank}")

    def party(rank):
        link, own = libspu.link.create_mem(links, rank), libspu.RuntimeConfig(config)
        own.enable_pphlo_profile = rank == 0
        runtime, clock = api.Runtime(link, own), []
        for variable, pair in zip(names, shares, strict=True):
            runtime.set_var(variable, pair[rank])
        for _ in range(1 + int(runs)):
            runtime.run(program)
            link.barrier()
            clock.append(time.process_time())  # of both threads
        return statistics.mean(np.diff(clock)), runtime.get_var("y")

    with ThreadPoolExecutor(2) as threads:
        seconds, results = zip(*threads.map(party, range(2)), strict=True)
    np.savez(result_file, seconds=seconds[0], result=io.reconstruct(results))


if __name__ == "__main__":
    main(*sys.argv[1:])

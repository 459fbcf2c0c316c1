"""SPU's side of engines.py. It runs in an environment of its own, which has neither torch nor us.

    python bench/spu_peer.py NAME INPUTS.npz RESULT.npz RUNS

Two parties in threads, SEMI2K on a 64-bit ring with a trusted first party, 16 fractional bits.
Compiling, sharing and opening are not timed. SPU logs its traffic on standard output.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from spu import api, libspu
from spu.utils import frontend


def softmax(x):
    terms = jnp.exp(x - x.max(-1, keepdims=True))
    return terms * (1 / terms.sum(-1, keepdims=True))  # jax.nn.softmax divides every term


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * weight + bias


def bert_layer(x, *weights):
    query, key, value, out, norm1, up, down, norm2 = zip(weights[::2], weights[1::2], strict=True)

    def linear(x, layer):
        return x @ layer[0].T + layer[1]

    q, k, v = (linear(x, each).reshape(-1, 12, 64).swapaxes(0, 1) for each in (query, key, value))
    mixed = softmax(q @ k.swapaxes(1, 2) / 8) @ v
    x = layer_norm(x + linear(mixed.swapaxes(0, 1).reshape(x.shape), out), *norm1)
    return layer_norm(x + linear(jax.nn.gelu(linear(x, up)), down), *norm2)


FUNCTIONS = {
    "relu-256": jax.nn.relu,
    "relu": jax.nn.relu,
    "product": jnp.multiply,
    "exp": jnp.exp,
    "log": jnp.log,
    "reciprocal": jnp.reciprocal,
    "rsqrt": jax.lax.rsqrt,
    "gelu": jax.nn.gelu,  # by tanh: less accurate, but the exact form takes five times the bytes
    "softmax": softmax,
    "argmax": jnp.argmax,
    "sort": jnp.sort,
    "bert": bert_layer,
}


def main(name, inputs_file, result_file, runs):
    inputs = list(np.load(inputs_file).values())
    config = libspu.RuntimeConfig(libspu.ProtocolKind.SEMI2K, libspu.FieldType.FM64, 16)
    config.max_concurrency = 1
    if name == "exp":  # its default is 17% off on this range
        config.fxp_exp_mode = libspu.RuntimeConfig.ExpMode.EXP_PADE
    secret, names = libspu.Visibility.VIS_SECRET, [f"in{i}" for i in range(len(inputs))]
    program, _ = frontend.compile(
        frontend.Kind.JAX,
        FUNCTIONS[name],
        inputs,
        {},
        names,
        [secret] * len(names),
        lambda _: ["y"],
    )
    io = api.Io(2, config)
    shares = [io.make_shares(each, secret) for each in inputs]

    def party(links, rank, repeats, logs):
        link, own = libspu.link.create_mem(links, rank), libspu.RuntimeConfig(config)
        own.enable_pphlo_profile = logs and rank == 0
        runtime, seconds = api.Runtime(link, own), []
        for variable, pair in zip(names, shares, strict=True):
            runtime.set_var(variable, pair[rank])
        for _ in range(repeats):
            link.barrier()
            start = time.perf_counter()
            runtime.run(program)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds), runtime.get_var("y")

    for repeats, logs in (1, True), (int(runs), False):
        links = libspu.link.Desc()
        links.id, links.recv_timeout_ms = f"logs {logs}", 600_000
        for rank in range(2):
            links.add_party(f"party {rank}", f"thread {rank}")
        with ThreadPoolExecutor(2) as threads:
            jobs = [threads.submit(party, links, rank, repeats, logs) for rank in range(2)]
            seconds, results = zip(*(job.result() for job in jobs), strict=True)
    np.savez(result_file, seconds=max(seconds), result=io.reconstruct(results))


if __name__ == "__main__":
    main(*sys.argv[1:])

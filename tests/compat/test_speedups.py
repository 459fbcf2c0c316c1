import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import crypten
import pytest
import torch

from mpcpack.compat import intercept


def run_workload(no_speedups, flags):
    run = subprocess.run(
        [sys.executable, Path(__file__).with_name("workload.py"), *flags],
        env={**os.environ, "MPCPACK_NO_SPEEDUPS": no_speedups},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])  # some versions of gloo print first


@pytest.mark.parametrize("flags", [[], pytest.param(["--full"], marks=pytest.mark.slow)])
def test_shares_messages_and_generators_are_the_same_without_the_speed_ups(flags):
    with ThreadPoolExecutor() as threads:
        fast, plain = threads.map(run_workload, ["0", "1"], [flags] * 2)
    assert "ring-products" in fast["speed-ups"]
    assert plain["speed-ups"] == []
    assert len(plain["reports"]) == 6
    for setting, ranks in plain["reports"].items():
        for rank, operations in enumerate(ranks):
            for operation, expected in operations.items():
                assert fast["reports"][setting][rank][operation] == expected, (setting, operation)


@pytest.mark.parametrize(("provider", "expected"), [("TFP", [3, 2]), ("TTP", [2, 2])])
def test_no_rank_computes_a_product_that_it_does_not_need(warm, provider, expected):
    def party():
        from mpcpack.compat.fast import arithmetic, providers

        calls = []

        def counting(product):
            return lambda *args, **options: calls.append(args[0]) or product(*args, **options)

        x = crypten.cryptensor(torch.ones(3, 3))
        with intercept(arithmetic, "product", counting), intercept(providers, "product", counting):
            x.matmul(x)
        return len(calls)

    parties = warm(2) if provider == "TFP" else warm(2, provider=provider)
    assert parties.run(party) == expected

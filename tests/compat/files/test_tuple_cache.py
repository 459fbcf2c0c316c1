import crypten
import pytest
import torch

X = torch.tensor([[[1.5, -2.0, 3.0]]])
EXPECTED = torch.conv1d(X.square() * X.relu(), X, stride=[2])


def program():
    x = crypten.cryptensor(X)
    return (x.square() * x.relu()).conv1d(x, stride=[2]).get_plain_text()


def with_empty_cache(job, *args):
    provider = crypten.mpc.get_default_provider()
    try:
        return job(provider, *args)
    finally:
        provider.__init__()


def in_stock(provider):
    return sum(map(len, provider.tuple_cache.values()))


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_saved_cache_is_used_once_and_then_fresh_tuples_are(warm, tmp_path, world_size):
    def job(provider):
        crypten.trace_once()
        program()
        crypten.trace_once()
        crypten.fill_cache()
        filled = in_stock(provider)
        provider.save_cache(tmp_path)
        saved = in_stock(provider)
        provider.load_cache(tmp_path)
        loaded = in_stock(provider)
        from_cache = program()
        return (filled, saved, loaded, in_stock(provider)), [from_cache, program()]

    for (filled, saved, loaded, left), results in warm(world_size, engine="crypten").run(
        with_empty_cache, job
    ):
        assert filled == loaded > 0 == saved == left
        torch.testing.assert_close(results, [EXPECTED, EXPECTED], atol=1e-2, rtol=0)
    assert list(tmp_path.iterdir()) == []

"""What this repository's own tests need. Users of mpcpack need no conftest."""

from collections import OrderedDict

import pytest

import mpcpack

WARM_CREWS = 6


@pytest.fixture(scope="session")
def warm():
    """Gives `Parties` for these options that stay warm between tests. Do not close them."""
    pool = OrderedDict()

    def get(world_size=2, **options):
        options.setdefault("timeout", 300)
        key = repr((world_size, sorted(options.items())))
        pool[key] = parties = pool.pop(key, None) or mpcpack.Parties(world_size, **options)
        if len(pool) > WARM_CREWS:
            parties_idle_longest = pool.popitem(last=False)[1]
            parties_idle_longest._crew.close()  # they start again if a test still holds them
        return parties

    yield get
    for parties in pool.values():
        parties.close()

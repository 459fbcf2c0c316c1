import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mpcpack.compat.fast import masks
from mpcpack.compat.fast.masks import Op

EXPECTED = {
    Op.SET: lambda before, drawn: drawn,
    Op.ADD: torch.add,
    Op.SUB: torch.sub,
    Op.XOR: torch.bitwise_xor,
    Op.SKIP: lambda before, drawn: before,
}


@pytest.fixture(scope="module", params=["torch", "native"])
def mix(request):
    if request.param == "torch":
        return masks.mix_with_torch
    pytest.importorskip(
        "mpcpack.compat.fast._native", reason="built only where there is a compiler"
    )
    return masks.native_mixer()


def as_crypten_draws(count, generator):
    return torch.randint(-(2**63), 2**63 - 1, (count,), generator=generator)


# The generator works in blocks of 312 masks, and a bit takes half a mask.
counts = st.sampled_from([0, 1, 311, 312, 313, 624, 1024, 40_000]) | st.integers(0, 700)
steps = st.tuples(st.sampled_from([0, 1, 623]), st.sampled_from(Op), st.lists(counts, max_size=3))


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(seed=st.integers(0, 2**63), steps=st.lists(steps, min_size=1, max_size=4))
def test_masks_and_generator_states_are_torchs(mix, seed, steps):
    ours, theirs = (torch.Generator().manual_seed(seed) for _ in range(2))
    for bits, op, sizes in steps:
        for generator in ours, theirs:
            torch.randint(0, 2, (bits,), generator=generator)
        buffers = [torch.arange(size) for size in sizes]
        expected = [EXPECTED[op](each, as_crypten_draws(len(each), theirs)) for each in buffers]
        mix(ours, op, *buffers)
        assert all(map(torch.equal, buffers, expected))
        assert torch.equal(ours.get_state(), theirs.get_state())


def test_the_one_draw_that_wraps_around_the_range_is_torchs_too(mix):
    ours, theirs = torch.Generator(), torch.Generator()
    as_crypten_draws(1, ours)
    state = ours.get_state()
    state[24:].view(torch.int64)[2:4] = 0x12DD9BB3  # the word that is tempered to all ones
    drawn = torch.empty(2000, dtype=torch.int64)
    mix(ours.set_state(state), Op.SET, drawn)
    assert drawn[0] == -(2**63)
    assert torch.equal(drawn, as_crypten_draws(2000, theirs.set_state(state)))


def test_a_mixer_that_disagrees_with_torch_is_turned_down():
    with pytest.raises(RuntimeError, match="another way"):
        masks.checked(lambda generator, op, buffer: buffer.random_(generator=generator))

"""The protocols' inner loops in NumPy. `_loops.c` gives the same bits faster, and replaces them.

Arrays are contiguous int64. A function that is named `add_` folds its result into its last array.
"""

from functools import cache

import numpy as np

from mpcpack.protocols.operations import LIMIT
from mpcpack.protocols.ring import c_module
from mpcpack.protocols.wide_ring import Wide, is_under, times

# For 64 values: "j is below this digit" for 15 values of j and 16 digits, and then the top bits.
TABLE_WORDS = 15 * 16 + 1
# A gate's four digits are rows 0 to 3 ("below", lowest first) and 4 to 7 ("equal"). It opens these.
GATE_INPUTS = (7, 6, 5, 2, 1, 0, 4)
# Each input is multiplied by the "equal" of so many digits above it, which are the first inputs.
_ABOVE = (0, 1, 2, 1, 2, 3, 3)
# Digits are laid out so that the four gates' first inputs are neighbours, then their second...
_DIGITS = np.arange(16).reshape(4, 4).T.reshape(-1)

WAVE_BITS = 30  # the fractional bits of a sine
_HALF = 1 << (WAVE_BITS - 1)
_ANGLE_BITS = 12  # that each of two tables reads
_TAU = 6588397  # with 20 fractional bits

# The high words of a, b and a b; the top bits t and u of a and b; t b and u a.
TRIPLE_ROWS = 7


@cache
def mask_product_count(inputs: int) -> int:
    return sum(2**above - 1 for above in _ABOVE[:inputs])


def _packed(bits: np.ndarray) -> np.ndarray:
    """From [words, ..., 64] booleans to [words, ...] planes."""
    return np.packbits(bits, axis=-1, bitorder="little").view(np.int64)[..., 0]


def _split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The digits of all but the top bit, in [words, 16, 64], and the plane of top bits."""
    groups = np.pad(values, (0, -len(values) % 64)).reshape(-1, 64)
    digits = ((groups << 1)[:, None] >> (4 * _DIGITS[:, None])) & 15
    return digits.astype(np.uint8), _packed(groups < 0)


def add_tables(masks: np.ndarray, tables: np.ndarray) -> None:
    digits, top = _split(masks)
    steps = np.arange(15, dtype=np.uint8)[:, None, None]
    tables[:, :-1] ^= _packed(steps < digits[:, None]).reshape(len(tables), -1)
    tables[:, -1] ^= top


def read_tables(
    opened: np.ndarray,
    bounds: np.ndarray,
    tables: np.ndarray,
    digits: np.ndarray,
    signs: np.ndarray,
    is_first: bool,
) -> None:
    """Fills in shares of how each digit of `opened - bound` compares, and of the top bits' xor."""
    below = tables[:, :-1].reshape(-1, 15, 16)
    edges = [np.full_like(below[:, :1], -is_first), below, np.zeros_like(below[:, :1])]
    below = np.concatenate(edges, axis=1)  # from j = -1 to 15
    for row, bound in enumerate(bounds):
        own, top = _split(opened - bound)
        chosen = _packed(np.arange(16, dtype=np.uint8)[:, None, None] == own[:, None])
        digits[:, row, 0] = np.bitwise_or.reduce(chosen & below[:, 1:], axis=1)
        digits[:, row, 1] = np.bitwise_or.reduce(chosen & (below[:, 1:] ^ below[:, :-1]), axis=1)
        signs[:, row] = tables[:, -1] ^ (top & -is_first)


def add_mask_products(masks: np.ndarray, products: np.ndarray, inputs: int, gates: int) -> None:
    """Each input's mask times every product of the masks of the "equal" bits above it."""
    subsets, start = np.full_like(masks[:, :, :1], -1), 0
    for row, above in enumerate(_ABOVE[:inputs]):
        own = masks[:, :, row, None] & subsets[:, :, : 2**above]
        products[:, :, start : start + 2**above - 1] ^= own[:, :, 1:]
        start += 2**above - 1
        if row < 3:
            subsets = np.concatenate([subsets, own], axis=2)


def run_gates(
    opened: np.ndarray,
    masks: np.ndarray,
    products: np.ndarray,
    joined: np.ndarray,
    inputs: int,
    gates: int,
    is_first: bool,
) -> None:
    """Fills in shares of "below", less the top digit's, and of "equal" if there are 7 inputs."""
    subsets, start = np.full_like(masks[:, :, :1], -is_first), 0
    joined[...] = 0
    for row, above in enumerate(_ABOVE[:inputs]):
        dealt = products[:, :, start : start + 2**above - 1]
        own = np.concatenate([masks[:, :, row, None], dealt], axis=2)
        start += 2**above - 1
        if row < 3:
            subsets = np.concatenate([subsets, own], axis=2)
            continue
        terms = own ^ (opened[:, :, row, None] & subsets[:, :, : 2**above])
        for level in reversed(range(above)):
            terms = (opened[:, :, level, None] & terms[:, :, : 2**level]) ^ terms[:, :, 2**level :]
        joined[:, :, int(row == 6)] ^= terms[:, :, 0]


def _unpacked(planes: np.ndarray, count: int) -> np.ndarray:
    """From [words, bounds] to ones and zeros in [bounds, count]."""
    octets = np.ascontiguousarray(planes.T).view(np.uint8)
    return np.unpackbits(octets, axis=1, count=count, bitorder="little")


def add_flips(flips: np.ndarray, masks: np.ndarray, shares: np.ndarray, bounds: int) -> None:
    """Turns the others' shares of each flip s, and of s times each mask, into rank 0's."""
    flip = _unpacked(flips, shares.shape[2])
    shares[0] = flip - shares[0]
    shares[1:] = flip * masks[:, None] - shares[1:]


def unflip(
    flipped: np.ndarray,
    dealt: np.ndarray,
    opened: np.ndarray,
    factors: np.ndarray,
    bits: np.ndarray,
    products: np.ndarray,
    bounds: int,
    start: int,
    is_first: bool,
) -> None:
    """Fills in a chunk of bits, and of products. A bit is s where `flipped` is 0, or else 1 - s."""
    is_set, chunk = _unpacked(flipped, dealt.shape[2]), slice(start, start + dealt.shape[2])
    bits.reshape(bounds, -1)[:, chunk] = np.where(is_set, is_first - dealt[0], dealt[0])
    for masked, factor, times_mask, product in zip(
        opened, factors, dealt[1:], products, strict=True
    ):
        part = masked[chunk] * dealt[0] - times_mask
        product.reshape(bounds, -1)[:, chunk] = np.where(is_set, factor[chunk] - part, part)


@cache
def angle_tables() -> np.ndarray:
    """Cosines and sines of an angle's first and second 12 bits, in [2, 2, 4096].

    No entry lies near enough to a half for one host's cosine to round it another way.
    """
    steps = np.arange(1 << _ANGLE_BITS) / np.array([[1 << _ANGLE_BITS], [1 << 2 * _ANGLE_BITS]])
    waves = np.stack([np.cos(2 * np.pi * steps), np.sin(2 * np.pi * steps)], axis=1)
    return np.round(waves * 2**WAVE_BITS).astype(np.int64)


def _turned(wave: np.ndarray, by: np.ndarray) -> np.ndarray:
    parts = [wave[0] * by[0] - wave[1] * by[1], wave[1] * by[0] + wave[0] * by[1]]
    return (np.stack(parts) + _HALF) >> WAVE_BITS


def _harmonics(angles: np.ndarray, tables: np.ndarray, count: int) -> np.ndarray:
    """The cosine and sine of each multiple of the angles, in [count, 2, values]."""
    last = (1 << _ANGLE_BITS) - 1
    coarse, fine = (angles >> 64 - _ANGLE_BITS) & last, (angles >> 64 - 2 * _ANGLE_BITS) & last
    rest = ((angles >> 8 & (1 << 32) - 1) * _TAU + (1 << 45)) >> 46  # so small that it is its sine
    wave = _turned(tables[0][:, coarse], tables[1][:, fine])
    waves = [_turned(wave, np.stack([np.full_like(rest, 1 << WAVE_BITS), rest]))]
    while len(waves) < count:
        waves.append(_turned(waves[-1], waves[0]))
    return np.stack(waves)


def add_harmonics(masks: np.ndarray, tables: np.ndarray, shares: np.ndarray) -> None:
    """Turns the other parties' shares of the masks' harmonics into rank 0's."""
    np.subtract(_harmonics(masks, tables, len(shares)), shares, out=shares)


def add_waves(
    opened: np.ndarray, tables: np.ndarray, weights: np.ndarray, shares: np.ndarray, out: np.ndarray
) -> None:
    """A share of the series at opened - mask, by the rules for the sine of a difference."""
    cos, sin = _harmonics(opened, tables, len(shares)).swapaxes(0, 1)
    a, b = weights.T[:, :, None]
    out += (((a * cos + b * sin + _HALF) >> WAVE_BITS) * shares[:, 0]).sum(0)
    out += (((a * sin - b * cos + _HALF) >> WAVE_BITS) * shares[:, 1]).sum(0)


def lifting(opened: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the mask's top bit decides a wrap, and where the opened word counts as negative."""
    return opened + LIMIT < 0, opened.view(np.uint64) >= LIMIT


def add_wide_triples(
    a: np.ndarray, b: np.ndarray, low: np.ndarray, words: np.ndarray, size: int
) -> None:
    """Turns the others' shares of a b, and of the rows in lanes of `size` bytes, into rank 0's."""
    rows = words.view(f"i{size}")[:, : len(a)]
    both, t, u = times(Wide.of(a), Wide.of(b)), a < 0, b < 0
    high = both.high - is_under(both.low, low)
    rows[...] = np.stack([a >> 63, b >> 63, high, t, u, t * b, u * a]) - rows
    np.subtract(both.low, low, out=low)


def use_wide_triples(
    e: np.ndarray,
    d: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    low: np.ndarray,
    words: np.ndarray,
    size: int,
    shift: int,
    is_first: bool,
) -> None:
    """Writes a share of x y / 2^shift over a, and its 64 fractional bits over e."""
    a_high, b_high, high, t, u, tb, ua = words.view(f"i{size}")[:, : len(e)].astype(np.int64)
    (x_wraps, e_sign), (y_wraps, d_sign) = lifting(e), lifting(d)
    left, right = Wide(e, -e_sign.astype(np.int64)), Wide(d, -d_sign.astype(np.int64))
    x_rest, y_rest = Wide(a, a_high + x_wraps * t), Wide(b, b_high + y_wraps * u)
    total = times(left, y_rest.plus(right) if is_first else y_rest).plus(times(x_rest, right))
    e[...], a[...] = total.plus(Wide(low, high + x_wraps * tb + y_wraps * ua)).up(64 - shift)


_LOOPS = (
    *(add_tables, read_tables, add_mask_products, run_gates, add_flips, unflip),
    *(add_harmonics, add_waves, add_wide_triples, use_wide_triples),
)
IN_NUMPY = {loop.__name__: loop for loop in _LOOPS}
if _compiled := c_module(f"{__package__}._loops"):
    globals().update({name: getattr(_compiled, name) for name in IN_NUMPY})

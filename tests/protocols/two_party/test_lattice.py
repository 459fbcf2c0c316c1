"""The lattice product, with each party in a thread of this process."""

import itertools
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mpcpack.compat.keystreams import Keystream
from mpcpack.protocols import ring
from mpcpack.protocols.two_party import lattice, lattice_plans
from mpcpack.protocols.two_party import lattice_cipher as cipher
from mpcpack.protocols.two_party import lattice_loops as loops
from mpcpack.protocols.two_party.lattice import Kept, Lattice, bytes_for
from mpcpack.protocols.two_party.lattice_layout import as_matrices
from mpcpack.protocols.two_party.lattice_loops import DEGREE, MODULI, MODULUS, PRIMES


def stream(purpose):
    return Keystream(bytes(16), str(purpose))


class Pair:
    def __init__(self):
        self.sent, self._inboxes = [[], []], [queue.Queue(), queue.Queue()]
        self.sides = [Lattice(stream(rank), self._exchange(rank)) for rank in (0, 1)]

    def _exchange(self, rank):
        def exchange(array, setup=False):
            self.sent[rank].append(array)
            self._inboxes[1 - rank].put(array)
            return self._inboxes[rank].get(timeout=60)

        return exchange

    def cross_terms(self, op, x, y, options, extra_bits, kept=(None, None)):
        """x and y are [rank, low or high, ...]. Gives the sum of the shares, and the bytes."""

        def side(rank):
            (x_low, x_high), (y_low, y_high) = x[rank], y[rank]
            return self.sides[rank].cross_terms(
                op, x_low, y_low, options, extra_bits, x_high, y_high, kept[rank]
            )

        self.sent = [[], []]
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(side, (0, 1))
        total = (whole(first) + whole(second)) % 2 ** (64 + extra_bits)
        return total, sum(array.nbytes for array in itertools.chain(*self.sent))


def whole(words):
    low, high = (part.view(np.uint64).astype(object) for part in words)
    return high << 64 | low


def expected(op, x, y, options, extra_bits):
    """By torch's own products, on digits so short that nothing wraps."""
    total = 0
    for left, right in ((whole(x[0]), whole(y[1])), (whole(x[1]), whole(y[0]))):
        starts = range(0, 64 + extra_bits, 23)
        a, b = ({at: (v >> at & 2**23 - 1).astype(int) for at in starts} for v in (left, right))
        for i, j in itertools.product(starts, starts):
            if i + j < 64 + extra_bits:
                total += ring.bilinear(op, a[i], b[j], options).astype(object) << i + j
    return total % 2 ** (64 + extra_bits)


def shares(*shape):
    return stream(shape).draw((2, 2, *shape))


PRODUCTS = [
    ("matmul", (5, 7), (7, 3), {}),
    ("matmul", (7,), (7,), {}),
    ("matmul", (7,), (2, 7, 3), {}),
    ("matmul", (2, 5, 7), (7,), {}),
    ("matmul", (5, 7), (2, 3, 7, 4), {}),
    ("matmul", (3, 1, 5, 7), (2, 7, 4), {}),
    ("matmul", (4, 0), (0, 3), {}),
    ("matmul", (0, 4), (4, 3), {}),
    ("gram", (11, 2, 9), (11, 3, 9), {}),
    ("conv1d", (2, 4, 9), (6, 2, 3), {"stride": 2, "padding": 2, "groups": 2}),
    ("conv1d", (4, 9), (6, 4, 3), {"padding": "valid"}),
    ("conv2d", (2, 3, 8, 7), (4, 3, 3, 2), {"stride": (2, 1), "dilation": [1, 3], "padding": 1}),
    ("conv2d", (1, 2, 6, 6), (2, 2, 3, 5), {"padding": "same", "dilation": 2}),
    ("conv2d", (0, 2, 6, 6), (2, 2, 3, 3), {}),
    ("conv_transpose1d", (2, 4, 5), (4, 3, 2), {"stride": 3, "padding": 2, "groups": 2}),
    ("conv_transpose2d", (2, 2, 4, 3), (2, 3, 3, 2), {"stride": 2, "output_padding": (1, 0)}),
    ("conv_transpose2d", (2, 4, 3), (2, 1, 2, 2), {"dilation": 2, "padding": (0, 1)}),
]


@pytest.mark.parametrize(("op", "left", "right", "options"), PRODUCTS)
def test_every_product_is_one_of_matrices(op, left, right, options):
    x, y = shares(*left)[0, 0], shares(*right)[1, 0]
    a, b, finish = as_matrices(op, x[..., None], y[..., None], options)
    result = finish((a[..., 0] @ b[..., 0])[..., None])[..., 0]
    assert np.array_equal(result, ring.bilinear(op, x, y, options))


@pytest.mark.parametrize(
    ("op", "left", "right", "options", "extra_bits"),
    [(*case, bits) for case, bits in zip(PRODUCTS, itertools.cycle([16, 0, 28, 48, 1]))]
    + [("matmul", (64, 50), (50, 70), {}, 16), ("matmul", (3, 90), (90, 200), {}, 32)],
)
def test_the_shares_add_up_to_the_cross_terms(op, left, right, options, extra_bits):
    case = op, shares(*left), ~shares(*right), options, extra_bits
    assert np.array_equal(Pair().cross_terms(*case)[0], expected(*case))


def test_work_in_chunks_gives_the_same_sums(monkeypatch):
    for name, value in {"_IN_A_ROUND": 2, "_SUMS": 2, "MOST_HELD": 2, "_WINDOW_ENTRIES": 1}.items():
        monkeypatch.setattr(lattice, name, value)
    monkeypatch.setattr(lattice, "cheapest", lambda *key: lattice_plans.Plan(*key, 2, 3, 2))
    for case in [
        ("matmul", shares(3, 7), shares(7, 3), {}, 16),
        ("conv1d", shares(2, 1, 3), shares(2, 1, 2), {}, 0),
    ]:
        assert np.array_equal(Pair().cross_terms(*case)[0], expected(*case))


def test_a_kept_matrix_and_its_transpose_are_encrypted_once():
    pair, stores, data = Pair(), ({}, {}), shares(10000, 30)
    turned, sent = data.swapaxes(2, 3), []
    for x, y, side, transposed in [
        (data, shares(30, 1), 0, False),
        (data, ~shares(30, 1), 0, False),
        (turned, shares(10000), 0, True),
        (shares(1, 10000), data, 1, False),
        (shares(30), turned, 1, True),
    ]:
        kept = [Kept(side, store, transposed) for store in stores]
        total, size = pair.cross_terms("matmul", x, y, {}, 16, kept)
        low = x[0, 0] @ y[1, 0] + x[1, 0] @ y[0, 0]
        assert np.array_equal(total % 2**64, low.view(np.uint64))
        sent.append(size / 1e6)
    assert sent[0] < 24
    assert sent[1] == sent[4] < 2
    assert sent[2] == sent[3] < 3.5


def test_kept_filters_are_encrypted_once():
    pair, kept = Pair(), [Kept(1, {}), Kept(1, {})]
    case = "conv2d", shares(1, 4, 5, 5), shares(6, 2, 3, 3), {"groups": 2}, 16
    (_, first), (total, second) = (pair.cross_terms(*case, kept) for _ in range(2))
    assert np.array_equal(total, expected(*case))
    assert first - second >= 4 * cipher.CIPHERTEXT_BYTES
    assert Pair().cross_terms(*case, kept)[1] == first  # not for other keys
    alone = "conv2d", shares(2, 3, 3), shares(2, 2, 2, 2), {}, 0
    kept = [Kept(1, {}), Kept(1, {})]
    for case in alone, ("conv_transpose2d", *alone[1:]):
        assert np.array_equal(pair.cross_terms(*case, kept)[0], expected(*case))


def test_the_bytes_are_known_beforehand_and_keys_are_made_once():
    pair, case = Pair(), ("matmul", shares(5, 8, 30), shares(5, 30, 4), {}, 16)
    assert pair.cross_terms("matmul", shares(2, 0), shares(0, 2), {}, 0)[1] == 0
    first, second = (pair.cross_terms(*case)[1] for _ in range(2))
    assert (
        first - 2 * cipher.CIPHERTEXT_BYTES
        == second
        == bytes_for(case[0], case[1][0, 0], case[2][0, 0], {}, 16)
    )
    assert bytes_for("matmul", shares(128, 768)[0, 0], np.zeros((768, 768), int), {}, 16) < 77e6


@pytest.mark.skipif(loops.compiled is None, reason="the C module is not built")
def test_numpy_gives_the_bits_of_the_c_loops(monkeypatch):
    def messages():
        pair = Pair()
        pair.cross_terms("matmul", shares(3, 4), shares(4, 2), {}, 0)
        largest = np.broadcast_to(MODULI - 1, (loops.MOST_TERMS, 1, *cipher.SHAPE)).copy()
        short = loops.transform(stream(0).draw((loops.MOST_TERMS, 1, len(PRIMES), 64)) % MODULI)
        sums = [loops.add_products(largest[:1].copy(), largest, by) for by in (largest, short)]
        turned = [loops.transform(largest[0].copy(), back) for back in (False, True)]
        return [*pair.sent[0], *sums, *turned, loops.to_fractions(sums[1], 51)]

    in_c = messages()
    monkeypatch.setattr(loops, "compiled", None)
    assert all(itertools.starmap(np.array_equal, zip(in_c, messages(), strict=True)))


# ---- Secrecy. The key's owner is the observer, and knows the errors of its own ciphertexts. ----


def centred(residues):
    """The integers that [prime, coefficient] stand for."""
    weights = np.array([[MODULUS // p * pow(MODULUS // p, -1, p)] for p in PRIMES], object)
    return ((residues.astype(object) * weights).sum(0) + MODULUS // 2) % MODULUS - MODULUS // 2


def replies(count, places, bits=80):
    """The owner's key, and replies and masks for a product by a factor of zero."""
    owner = cipher.SecretKey(stream("owner"))
    peer = cipher.PublicKey(owner.encrypt(np.zeros((1, 2), np.uint64)), stream("peer"))
    products = np.zeros((count, 2, *cipher.SHAPE), np.int64)
    return owner, [peer.reply(product, places, bits, 0) for product in products]


def is_balanced(data, axis=None):
    bits = np.unpackbits(data.view(np.uint8), axis=-1)
    return np.all(
        abs(bits.mean(axis) - 0.5) < 3 / np.sqrt(bits.size if axis is None else len(bits))
    )


def test_the_parameters_are_within_the_standard():
    assert DEGREE == 8192
    assert MODULUS < 2**218
    assert all(pow(2, p - 1, p) == 1 and p % (2 * DEGREE) == 1 for p in PRIMES)


def test_a_ciphertext_has_a_ternary_secret_a_fresh_seed_and_a_fresh_error():
    key = cipher.SecretKey(stream(0))
    secret = centred(loops.transform(key._secret[0, 0].copy(), back=True)).astype(int)
    assert np.all(abs(np.bincount(secret + 1) / DEGREE - 1 / 3) < 0.02)
    both = cipher.expanded(np.stack([key.encrypt(np.zeros((1, 2), np.uint64)) for _ in range(2)]))
    assert is_balanced((both[0, 1] ^ both[1, 1]).astype(np.uint32))
    phases = loops.add_products(both[:, :1].copy(), key._secret, both[None, :, 1].copy())
    errors = [centred(each[0]).astype(int) for each in loops.transform(phases, back=True)]
    assert 3.2 < np.std(errors) < 3.6
    assert np.max(np.abs(errors)) <= cipher.LARGEST_ERROR
    assert abs(np.corrcoef(errors)[0, 1]) < 0.05


@pytest.mark.parametrize("bits", [64, 80, 112])
def test_the_noise_of_a_reply_is_flooded(bits):
    places = np.arange(DEGREE)
    owner, [(reply, mask)] = replies(1, places, bits)
    noise = loops.shifted(loops.added(owner.phase(reply, places, bits), mask), bits)
    units = noise[:, 1].view(np.int64) / 2**64
    assert np.all(abs(np.histogram(units, 4, (-1 / 16, 1 / 16))[0] / DEGREE - 1 / 4) < 0.04)


def test_the_flood_leaves_no_gaps_for_the_noise_to_show_in():
    peer = cipher.PublicKey(np.zeros(cipher.CIPHERTEXT_BYTES, np.uint8), stream(0))
    for bits in (64, 80, 93):
        width = cipher.flood_bits(bits)
        flood = centred(peer._flood(2000, bits)) + 2 ** (width - 1)
        assert 0 <= flood.min() < flood.max() < 2**width
        assert all(abs((flood >> bit & 1).mean() - 0.5) < 0.06 for bit in range(width))


def test_a_fresh_encryption_of_zero_hides_the_factor():
    """Without one, c1 would be the factor, here zero, times the ciphertext's c1."""
    _, [(first, _), (second, _)] = replies(2, np.arange(1))
    assert is_balanced(first)
    assert is_balanced(first ^ second)


def test_the_encryption_of_zero_has_an_error():
    """Without one, dividing c1 by the public key's would undo it."""
    peer = cipher.PublicKey(np.zeros(cipher.CIPHERTEXT_BYTES, np.uint8), stream(0))
    peer._zero[:] = 0
    error = centred(peer._with_fresh_zero(np.zeros((2, *cipher.SHAPE), np.int64))[1])
    assert 3.2 < error.astype(int).std() < 3.6


def test_what_the_owner_decrypts_is_masked_afresh():
    places = np.arange(DEGREE)
    owner, both = replies(2, places)
    first, second = (owner.decrypt(reply, places, 80).view(np.uint8)[:, -10:] for reply, _ in both)
    assert is_balanced(first, axis=0)
    assert is_balanced(first ^ second, axis=0)


@pytest.mark.parametrize("bits", [64, 80, 92, 112])
def test_the_worst_noise_is_far_below_the_flood(bits, monkeypatch):
    """Every error, secret and factor is at its largest, so one coefficient sums them all."""
    monkeypatch.setattr(cipher, "_error", lambda *_: np.full(DEGREE, cipher.LARGEST_ERROR))
    ones = loops.transform(np.ones((1, 1, *cipher.SHAPE), np.int64))
    monkeypatch.setattr(cipher, "_ternary", lambda *_: ones.copy())
    plan = lattice_plans.Plan((1, 1, 3 * 128, 64), bits, rows=1, depth=128, columns=64)
    owner, nothing = cipher.SecretKey(stream(0)), np.zeros((1, 2), np.uint64)
    peer = cipher.PublicKey(owner.encrypt(nothing), stream(1))
    ciphertexts = np.stack([owner.encrypt(nothing) for _ in range(3)])
    product = lattice._sums(plan, ciphertexts, np.full((3, 1, DEGREE, 2), 2**64 - 1, np.uint64))[0]
    c0, c1 = loops.transform(peer._with_fresh_zero(product))
    loops.add_products(c0[None, None], owner._secret, c1[None, None])
    noise = centred(loops.transform(c0, back=True)[:, -1:])[0]
    allowed = 2 ** (cipher.flood_bits(bits) - 64)
    assert allowed / 4 < noise <= allowed


def test_no_plan_can_show_its_noise_or_fail_to_decrypt():
    for bits, k, n in itertools.product([64, 65, 80, 96, 112], [1, 768, 10**7], [1, 8000]):
        plan = lattice_plans.cheapest((1, 2, k, n), bits)
        terms = min(-(-k // plan.depth) * plan.depth, lattice.MOST_HELD * plan.depth) * plan.columns
        noise = terms * (2 ** plan.limbs().step - 1) * 25 + 2 * DEGREE * 24 + 2
        assert noise * 2**64 <= 2 ** cipher.flood_bits(bits)
        for shift in plan.limbs():
            c0, c1 = (
                2.0 ** (bits - shift - 8 * size) for size in cipher.reply_widths(bits - shift)
            )
            flooded = (2 ** (cipher.flood_bits(bits) - 1) + noise) * 2**bits / MODULUS
            assert c0 + DEGREE * c1 + flooded < 0.45

"""The steps that serve only secrecy, which no right answer would miss."""

import numpy as np
import pytest

from mpcpack.protocols.two_party import base, comparison, ferret, loops, transfers, waves
from mpcpack.protocols.two_party.loops import CHUNK, DEPTH, TREES

ORDER = 2**252 + 27742317777372353535851937790883648493  # of X25519's group, from RFC 7748
COUNT = 512


def bits_of(words):
    return np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1)


def is_balanced(bits, axis=None):
    """Within six standard deviations of fair coins."""
    means = bits.mean(axis)
    return (abs(means - 0.5) < 3 / np.sqrt(bits.size / means.size)).all()


def all_pads(party, rows, count):
    return np.hstack([pads.reshape(7, -1) for _, pads in party.transfers.take(rows, count)])


@pytest.fixture(scope="module")
def stocked(new_pair):
    """Its later messages are the protocols' own. What both know is zero, and so hides nothing."""
    pair = new_pair()
    pair.run(lambda party: next(party.transfers.take(1, 10**6)))
    pair.run(lambda party: setattr(party.link.common, "draw", lambda n: np.zeros(n, np.int64)))
    return pair


def times_the_order(u):
    """The denominator of the result, by Montgomery's ladder. It is zero at the neutral point."""
    low, high = (1, 0), (u, 1)
    for bit in map(int, f"{ORDER:b}"):
        (x, z), (other_x, other_z) = (high, low) if bit else (low, high)
        added = (x * other_x - z * other_z) ** 2, u * (x * other_z - z * other_x) ** 2
        doubled = (x * x - z * z) ** 2, 4 * x * z * (x * x + 486662 * x * z + z * z)
        added, doubled = ([each % base.PRIME for each in point] for point in (added, doubled))
        low, high = (added, doubled) if bit else (doubled, added)
    return low[1]


@pytest.mark.parametrize("seed", range(4))
def test_a_decoy_lies_in_the_group_of_the_real_keys_and_opens_nothing(new_pair, seed):
    pair, choices = new_pair(seed), np.array([0, 1, 1])
    (offered, _), (_, chosen) = pair.run(lambda party: base.transfer_keys(party.link, choices))
    assert [offered[0], offered[3], offered[5]] == chosen
    assert len(set(offered)) == 6
    for [message] in pair.received:
        points = {int.from_bytes(point.tobytes(), "little") for point in message.reshape(-1, 4)}
        assert len(points) == 7
        assert not any(map(times_the_order, points))


def test_a_party_lacks_just_the_seed_that_its_delta_names(stocked):
    first, second = (party.transfers._extension for party in stocked.parties)
    seeds = zip(first._theirs, second._own, strict=True)
    lacking = np.reshape([mine._key != theirs._key for mine, theirs in seeds], (32, 16))
    assert (lacking == (np.arange(16) == first._delta[..., 0] @ [[1], [2], [4], [8]])).all()


def test_no_seed_travels_in_the_clear_or_under_a_pad_that_is_used_again(new_pair):
    pair = new_pair()
    pair.run(lambda party: all_pads(party, 1, 1))
    locked = pair.received[0][1].reshape(32, 4, 16, 2)
    for words in (locked, locked[:, :2] ^ locked[:, 2:], locked[:, :1] ^ locked[:, 1:]):
        assert len(np.unique(words)) == words.size
    differences = locked[:, :1] ^ locked[:, 1:]
    assert len(np.unique(differences[:, :, 0] ^ differences[:, :, 4])) == 32 * 3 * 2


def test_each_transfer_is_used_once_and_its_pads_are_unrelated(new_pair, monkeypatch):
    hashed, seeds, batch = [], [], ferret._batch
    pair = new_pair()
    watched, hash_blocks = pair.parties[0], pair.parties[0].transfers._hashed
    watched.transfers._hashed = lambda blocks: (
        hashed.append(+blocks[0][:, 1]) or hash_blocks(blocks)
    )

    def noting_the_seed(link, delta, seed, *rest):
        if link is watched.link:
            seeds.append(seed[0][: ferret.SEED, 1])
        return batch(link, delta, seed, *rest)

    monkeypatch.setattr(ferret, "_batch", noting_the_seed)
    sizes = (1, 3), (66, 40), (4, 3000), (1, 3), (130, 9000)  # into Ferret's second batch
    first, second = pair.run(lambda party: np.hstack([all_pads(party, *size) for size in sizes]))
    assert len(seeds) == 2
    for words in (np.concatenate(hashed + seeds), first[0], first[0] ^ first[2]):
        assert np.diff(np.sort(words)).all()
    assert (second[4:6] == np.where(second[6], first[2:4], first[:2])).all()
    assert is_balanced(second[6, : 1 << 20].reshape(-1, 1 << 10), axis=1)


def test_the_hash_has_a_new_tweak_for_each_chunk(new_pair):
    supply, blocks = new_pair().parties[0].transfers, np.ones((2, 4, 2), np.uint64)
    assert (supply._hashed(blocks)[:6] != supply._hashed(blocks)[:6]).all()


def test_the_hash_cannot_be_undone_with_its_key():
    def nothing(source, target):
        target[: len(source)] = source

    blocks, pads = np.arange(1, 17, dtype=np.uint64).reshape(2, 4, 2), np.empty((7, 4), np.uint64)
    loops.hash_blocks(nothing, blocks[0, 0], *blocks, pads)
    assert not pads[:6].any()


def test_ferret_has_masked_sums_fresh_columns_and_noise_at_a_random_place_in_each_tree(
    new_pair, monkeypatch
):
    pair, noise, columns, own_sums = new_pair(), [], [], []
    encode, grow_trees = loops.encode, loops.grow_trees

    def noting_noise(table, rows, blocks):
        if (table[:, 0] & np.uint64(1)).any():  # the choosing side's
            noise.extend(blocks[:, 0].reshape(-1, CHUNK // TREES, TREES) & np.uint64(1))
            columns.append(rows[:100].tobytes())
        encode(table, rows, blocks)

    def noting_sums(encrypt, delta, sums, leaves):
        grow_trees(encrypt, delta, sums, leaves)
        own_sums.append(sums.copy())

    monkeypatch.setattr(loops, "encode", noting_noise)
    monkeypatch.setattr(loops, "grow_trees", noting_sums)
    pair.run(lambda party: all_pads(party, 1, 200_000))
    assert (np.sum(noise, axis=1) == 1).all()
    assert is_balanced(np.argmax(noise, axis=1).reshape(-1, 1) >> np.arange(DEPTH) & 1, axis=0)
    assert len(set(columns)) == len(columns) // 2 > 1
    words = np.append(own_sums, [each[-1].view(np.uint64) for each in pair.received])
    assert np.diff(np.sort(words)).all()


ZEROS = np.zeros(COUNT, np.int64)
WORK = {
    "truncate": lambda party: party.shift(ZEROS, 15),
    "narrow": lambda party: party.multiply(ZEROS, +ZEROS),
    "wide": lambda party: party.multiply(ZEROS, ZEROS, 16, wide=True),
    "below": lambda party: party.below(ZEROS, (0, 0), times_x=True),
    "series": lambda party: party.series("gelu", ZEROS, 16, 16),
}


@pytest.mark.parametrize("name", WORK)
def test_all_that_is_sent_of_equal_shares_looks_random(stocked, name):
    stocked.run(WORK[name])
    for message in stocked.received[0] + stocked.received[1]:
        if len(message) > COUNT:  # a product's last word for each value is not full
            message = message[:-COUNT]
        assert len(np.unique(message)) == len(message)
        assert is_balanced(bits_of(message))


def test_the_entry_that_a_party_opens_is_masked_and_the_others_stay_shut(stocked, monkeypatch):
    supply, pads = stocked.parties[0].transfers, []
    take = supply.take

    def noting(rows, count):
        for some, each in take(rows, count):
            pads.append(each)
            yield some, each

    monkeypatch.setattr(supply, "take", noting)
    shares = stocked.run(
        lambda party: comparison._compare_digits(party.transfers, ZEROS, ZEROS[None])
    )
    assert is_balanced(shares[0], axis=-1)
    # Zero is greater than no digit, so under their masks a table's entries are all the same.
    own, choices = np.concatenate(pads, axis=2)[[4, 6]]
    opened = stocked.received[0][1].view(np.uint32) ^ np.bitwise_xor.reduce(own)
    entry = (choices << transfers.BIT_PLACES).sum(0)
    others = entry ^ np.arange(1, 16, dtype=np.uint64)[:, None]
    assert is_balanced((opened >> entry ^ opened >> others) & np.uint64(1), axis=1)


def test_the_coefficients_that_a_party_opens_are_masked(stocked):
    plan, digits = waves._plan("gelu", 20), np.zeros(COUNT, np.uint8)
    first, _ = stocked.run(
        lambda party: waves._coefficients(party.transfers, plan, digits, ZEROS, 1)
    )
    assert is_balanced(first[0][:, None] >> np.arange(20)[:, None] & 1, axis=-1)


def test_each_entry_and_each_block_of_a_table_has_its_own_pad(stocked):
    (keys, _, _), (_, own, entries) = stocked.run(
        lambda each: transfers.entry_keys(each.transfers, 50)
    )
    assert ((keys == own[:, None]).all(-1) == (entries[:, None] == np.arange(16))).all()
    [pads, _] = stocked.run(lambda party: waves._pads(party.link.next_tweak(), keys, 48).copy())
    blocks = pads.view(np.uint64)
    assert len(np.unique(blocks)) == blocks.size
    assert np.bitwise_xor.reduce(blocks[:, :4], axis=1).all()  # those of the keys cancel

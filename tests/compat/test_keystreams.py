import os

import crypten
import numpy as np
import pytest
import torch
from crypten.config import cfg
from crypten.mpc.primitives import ArithmeticSharedTensor
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from mpcpack.compat.keystreams import Keys, Keystream, derive

KEY = bytes(range(16))


def test_a_keystream_is_aes_in_counter_mode_however_it_is_cut():
    cipher = Cipher(algorithms.AES(derive(KEY, "test")), modes.CTR(bytes(16))).encryptor()
    expected = np.frombuffer(cipher.update(bytes(8 * 50_000)), np.int64)
    stream = Keystream(KEY, "test")
    assert np.array_equal(stream.draw(3), expected[:3])
    stream.skip(8 * 4)
    assert stream.draw(()) == expected[7]
    assert stream.draw((0, 2)).size == 0
    assert np.array_equal(stream.draw(49_992), expected[8:])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_repeat_its_parents_masks():
    stream, (reader, writer) = Keystream(KEY, "test"), os.pipe()
    stream.draw(1)
    if (child := os.fork()) == 0:
        os.write(writer, stream.draw(2).tobytes())
        os._exit(0)
    os.waitpid(child, 0)
    assert os.read(reader, 16) != stream.draw(2).tobytes()
    os.close(reader), os.close(writer)


@pytest.mark.parametrize("provider", ["TFP", "TTP"])
def test_no_mask_comes_from_a_mersenne_twister_or_twice(warm, provider):
    def party():
        generators = [torch.default_generator]
        generators += [devices[torch.device("cpu")] for devices in crypten.generators.values()]
        before = [generator.get_state() for generator in generators]
        x = crypten.cryptensor(torch.zeros(4))
        results = x, x * x, x.square(), x > 0, crypten.rand(4), x.to(crypten.mpc.binary)
        assert all(map(torch.equal, before, (generator.get_state() for generator in generators)))
        return [word for result in results for word in result.share.tolist()]

    parties = warm(3, provider=provider)
    words = [word for _ in range(2) for shares in parties.run(party) for word in shares]
    assert len(set(words)) == len(words)


def test_the_two_neighbours_together_cannot_unmask_a_party(warm):
    def party():
        share = ArithmeticSharedTensor.PRZS((2,)).share.numpy()
        pairs, rank = Keys.current.pairs, Keys.current.rank
        neighbours = Keys(rank, 4, pairs[rank], pairs).streams
        return share, neighbours["prev"].draw(2) - neighbours["next"].draw(2)

    shares, known = zip(*warm(4).run(party), strict=True)
    assert not np.sum(shares, axis=0).any()
    assert all((share != guess).all() for share, guess in zip(shares, known, strict=True))


def test_manual_seed_repeats_the_masks(warm):
    def party():
        rank, shares = crypten.communicator.get().get_rank(), []
        for seed in (1, 1, 2):
            with cfg.temp_override({"debug.debug_mode": True}):
                crypten.manual_seed(seed + rank, seed, 3)
            x = crypten.cryptensor([2.0])
            square = x * x
            assert square.get_plain_text().item() == pytest.approx(4, abs=1e-3)
            shares.append(square.share.item())
        return shares

    for first, again, other in warm(4).run(party):
        assert first == again != other

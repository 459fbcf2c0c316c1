import crypten
import torch

import mpcpack
from mpcpack import protocols


def test_a_simulation_inside_a_job_does_not_make_the_masks_start_again(warm):
    def job():
        before = protocols.current()
        mpcpack.simulate(lambda x: x * x, torch.ones(2))
        x = crypten.cryptensor([3.0])
        return protocols.current() is before, (x * x).get_plain_text().item()

    assert warm(provider="TFP").run(job) == [(True, 9)] * 2

"""What goes into the ranks, and what comes back."""

import dataclasses
import enum
import functools
import io
import threading

import crypten
import numpy as np
import pytest
import torch

import mpcpack
from mpcpack import current_party, per_rank
from mpcpack.runtime.shipping.calls import ship_call


class Scaler(torch.nn.Module):
    factor = 3


def test_tensors_come_back_in_rank_order():
    results = mpcpack.launch(lambda: torch.ones(3) * current_party().rank, world_size=3)
    assert [result.tolist() for result in results] == [[0.0] * 3, [1.0] * 3, [2.0] * 3]


def test_a_mebibyte_of_bytes_comes_back(warm):
    assert warm().run(lambda: b"x" * 2**20) == [b"x" * 2**20] * 2


def test_a_gibibyte_comes_back(warm):
    (result,) = warm(1).run(lambda: torch.arange(2**27))
    assert result.nbytes == 2**30
    assert result.sum().item() == 2**27 * (2**27 - 1) // 2


def test_parties_multiply_matrices_after_the_caller_has():
    torch.ones(2000, 2000) @ torch.ones(2000, 2000)
    results = mpcpack.launch(lambda: (torch.ones(500, 500) @ torch.ones(500, 500))[0, 0].item())
    assert results == [500, 500]


def test_the_decorator_passes_arguments_and_keywords():
    @mpcpack.run_multiprocess(world_size=2, maxsize=10)
    def scaled(values, *, timeout):
        return (crypten.cryptensor(values) * timeout).get_plain_text().tolist()

    assert scaled(torch.tensor([1.0, 2.0]), timeout=2) == [[2, 4], [2, 4]]
    assert scaled.__name__ == "scaled"


def test_local_classes_come_back_as_the_callers_own(warm):
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Answer:
        rank: int
        colour: Colour

        def doubled(self):
            return 2 * self.rank

    method = Answer.doubled
    results = warm().run(lambda: Answer(current_party().rank, Colour.RED))
    assert results == [Answer(0, Colour.RED), Answer(1, Colour.RED)]
    assert Answer.doubled is method


def test_a_rank_can_pickle_the_callers_class(warm):
    def save_and_load():
        file = io.BytesIO()
        torch.save(Scaler(), file)
        file.seek(0)
        return type(torch.load(file, weights_only=False)) is Scaler

    assert warm().run(save_and_load) == [True, True]


def test_a_cached_helper_travels(warm):
    @functools.cache
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    assert warm().run(factorial, 5) == [120, 120]


def test_a_returned_model_works(warm):
    def build():
        return crypten.nn.Sequential(crypten.nn.Linear(3, 2), crypten.nn.ReLU()).encrypt().decrypt()

    model, _ = warm().run(build)
    x, (weight, bias) = torch.randn(4, 3), model.parameters()
    torch.testing.assert_close(model(x), (x @ weight.T + bias).relu())


def test_per_rank_reaches_into_containers_and_keywords(warm):
    results = warm().run(lambda a, b: (a, b), [per_rank("x", "y")], b={"k": per_rank(1, None)})
    assert results == [(["x"], {"k": 1}), (["y"], {"k": None})]


@pytest.mark.parametrize("library", [torch, np])
def test_per_rank_sends_no_rank_anothers_row(library):
    rows = library.asarray([[0x1111111111111111], [0x2222222222222222]])
    shipments = ship_call(print, (per_rank(*rows),), {}, range(2), 2)
    seen = [(b"\x11" * 8 in own.pickled, b"\x22" * 8 in own.pickled) for own in shipments]
    assert seen == [(True, False), (False, True)]


def test_per_rank_needs_a_value_for_each_rank(warm):
    with pytest.raises(ValueError, match="3 values for 2 parties"):
        warm().run(print, per_rank(1, 2, 3))


def test_what_cannot_travel_is_named(warm):
    guard = threading.Lock()
    with pytest.raises(TypeError, match=r"'guard', which the function uses.*lock"):
        warm().run(lambda: guard.locked())
    with pytest.raises(TypeError, match="argument 2"):
        warm().run(print, 1, [guard])


def test_an_encrypted_value_from_outside_is_refused(warm):
    outside = object.__new__(crypten.mpc.MPCTensor)
    with pytest.raises(TypeError, match=r"argument 1.*get_plain_text"):
        warm().run(print, {"x": [outside]})


def test_an_encrypted_result_is_refused(warm):
    with pytest.raises(mpcpack.PartyError, match="could not send its result") as caught:
        warm().run(lambda: [crypten.cryptensor(torch.ones(1))])
    assert isinstance(caught.value.__cause__, TypeError)


def test_output_reaches_the_callers_streams(warm, capsys):
    def talk():
        import os

        print("line", current_party().rank, "é")
        os.write(2, b"unfinished")

    warm().run(talk)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == ["line 0 é", "line 1 é"]
    assert err == "unfinished" * 2


@pytest.mark.parametrize("world_size", [1, 16])
def test_the_smallest_and_largest_worlds_multiply(world_size):
    def square():
        x = crypten.cryptensor(torch.tensor([3.0]))
        return (x * x).get_plain_text().item()

    results = mpcpack.launch(square, world_size=world_size, provider="TTP")
    assert results == pytest.approx([9] * world_size, abs=0.01)

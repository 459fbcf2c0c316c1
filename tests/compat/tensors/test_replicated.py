import pytest
import torch
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor, replicated

from mpcpack import PartyError, launch

REPLICATED = {"mpc.protocol": "replicated"}
X = torch.tensor([[3, -2], [5, 7]])


def test_a_product_of_the_same_shares_has_fresh_shares_at_the_same_cost(warm):
    def party():
        x, bits = ArithmeticSharedTensor(X, precision=0), BinarySharedTensor(X)
        image = x.view(1, 1, 2, 2)
        products = [
            (lambda: x * x, X * X),
            (lambda: x.matmul(x), X @ X),
            (lambda: image.conv2d(image), (X * X).sum().view(1, 1, 1, 1)),
            (lambda: replicated.square(x), X * X),
            (lambda: replicated.AND(bits, bits), X),
        ]
        for product, expected in products:
            first, second = product(), product()
            assert (first.share != second.share).all()
            assert second.reveal().equal(expected)

    parties = warm(3, engine="crypten", config=REPLICATED)
    parties.run(party)
    assert (parties.cost.rounds, parties.cost.bytes) == (41, 2544)  # as without the repair


def test_a_party_cannot_solve_a_share_that_it_receives_for_the_secret(warm):
    def party():
        x = ArithmeticSharedTensor(torch.arange(50), precision=0)
        square = replicated.square(x)
        (own, before), (_, received) = replicated.replicate_shares([x.share, square.share])
        missing = torch.arange(50) - own - before  # what a right guess of the secret implies
        return (received == before**2 + 2 * before * missing).any().item()

    assert warm(3, engine="crypten", config=REPLICATED).run(party) == [False] * 3


def test_four_parties_are_refused_where_the_product_was_wrong():
    def party():
        x = ArithmeticSharedTensor(X, precision=0)
        return (x * x).reveal()

    with pytest.raises(PartyError, match="exactly 3 parties"):
        launch(party, world_size=4, engine="crypten", config=REPLICATED)

"""What cannot run on a secret says so, under the name that was called, and changes nothing."""

import crypten
import pytest
import torch
from torch.nn import functional as F

X = torch.tensor([0.5, -1.25, 2.0, 3.0])

# The call, the name in the message, and the reason or way out.
REFUSED = [
    (lambda x: x[x > 0], "Tensor.__getitem__", "torch.where"),
    (lambda x: X[x > 0], "Tensor.__getitem__", "torch.where"),
    (lambda x: x[(x > 0) * (x < 3)], "Tensor.__getitem__", "torch.where"),
    (lambda x: x[1 - (x > 0)], "Tensor.__getitem__", "index.long()"),
    (lambda x: x.__setitem__(x > 0, X[:3]), "Tensor.__setitem__", "torch.where"),
    (lambda x: x[: (x > 0).sum()], "Tensor.__getitem__", "get_plain_text"),
    (lambda x: x.masked_select(x > 0), "Tensor.masked_select", "how many"),
    (lambda x: x.nonzero(), "Tensor.nonzero", "mask.sum()"),
    (lambda x: torch.where(x > 0), "torch.where", "how many"),
    (lambda x: torch.unique(x), "unique", "Sort"),
    (lambda x: torch.bincount(x.long()), "torch.bincount", "one_hot"),
    (lambda x: F.one_hot(x.long()), "one_hot", "num_classes"),
    (lambda x: X.repeat_interleave(x.long()), "repeat_interleave", "output_size"),
    (lambda x: x[0].item(), "Tensor.item", "get_plain_text"),
    (lambda x: float(x[0]), "Tensor.__float__", "get_plain_text"),
    (lambda x: x.tolist(), "Tensor.tolist", "get_plain_text"),
    (lambda x: x.numpy(), "Tensor.numpy", "get_plain_text"),
    (lambda x: torch.equal(x, x), "torch.equal", "every party would see"),
    (lambda x: torch.linalg.eigh(x.view(2, 2)), "torch.linalg.eigh", "no secret form"),
    (lambda x: torch.fft.fft(x), "torch.fft.fft", "secret"),
    (lambda x: torch.rand_like(x).bernoulli(generator=torch.Generator()), "bernoulli", "generator"),
    (lambda x: x.to(torch.uint8), "Tensor.to", "wrap around"),
    (lambda x: x.long() & 3, "Tensor.__and__", "only masks"),
    (lambda x: torch.zeros(4).copy_(x), "Tensor.copy_", "new_zeros"),
    (lambda x: torch.add(x, torch.nan), "torch.add", "NaN"),
    (lambda x: x.data_ptr(), "Tensor.data_ptr", "share"),
]


def test_a_refusal_names_the_call_and_the_way_out(parties):
    def party():
        x, messages = crypten.cryptensor(X), []
        for call, _, _ in REFUSED:
            try:
                messages.append(f"returned {call(x)}")
            except Exception as error:
                messages.append(f"{isinstance(error, NotImplementedError)} {error}")
        return messages, x.get_plain_text()

    messages, unchanged = parties.run(party)[0]
    assert torch.equal(unchanged, X)
    assert [
        (name, message)
        for message, (_, name, advice) in zip(messages, REFUSED, strict=True)
        if not (message.startswith("True") and f"{name} cannot" in message and advice in message)
    ] == []


def test_a_branch_on_a_secret_is_refused(parties):
    def party():
        with pytest.raises(RuntimeError, match=r"every party would see.*torch\.where"):
            bool(crypten.cryptensor(X)[0] > 0)

    parties.run(party)


def type_of_error(call):
    with pytest.raises((AttributeError, IndexError, RuntimeError, TypeError, ValueError)) as caught:
        call()
    return caught.type


def test_bad_arguments_raise_what_torch_raises(parties):
    def errors(x):
        calls = [
            lambda: torch.sum(x, 3),
            lambda: torch.topk(x, 9),
            lambda: torch.matmul(x, X[:3]),
            lambda: x.std(colour=1),
            lambda: torch.quantile(x, 1.5),
            lambda: torch.index_select(x, 0, torch.tensor([4])),
            lambda: F.mse_loss(x, X, reduction="most"),
            lambda: x.no_such_method,
        ]
        return [type_of_error(call) for call in calls]

    assert parties.run(lambda: errors(crypten.cryptensor(X)))[0] == errors(X)

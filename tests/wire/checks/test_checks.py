import contextlib
import time

import crypten
import crypten.communicator as comm
import pytest
import torch
from crypten.config import cfg

import mpcpack
from mpcpack import DesyncError, current_party
from mpcpack.wire.checks import fingerprints
from mpcpack.wire.steps import current_steps


def rank():
    return current_party().rank


def secret(*values, **options):
    return crypten.cryptensor(torch.tensor(values or (1.0, 2.0)), **options)


def table(*shape):
    return crypten.cryptensor(torch.zeros(shape or (2, 2)))


def copied():
    target = table()
    target.copy_(secret().unsqueeze(rank()))
    return target.get_plain_text()


def written(view, write, opened=lambda whole, sibling: whole):
    whole = table() + secret()
    sibling = whole.t()
    write(view(whole))
    return opened(whole, sibling).get_plain_text()


def one_rank_reveals():
    price = secret()
    if rank() == 0:
        price.get_plain_text()
    comm.get().barrier()


def other_provider():
    cfg.mpc.provider = ["TFP", "TTP"][rank()]
    return (secret() * secret()).get_plain_text()


def other_config():
    cfg.encoder.precision_bits = 16 + rank()
    return secret().get_plain_text()


def extra_sharing():
    x = secret()
    if rank():
        secret()
    return (x * x).get_plain_text()


def swallowed():
    with contextlib.suppress(BaseException):
        [secret(), secret()][rank()].get_plain_text()


def assigned():
    x = secret()
    x[rank()] = secret(5.0)[0]
    return x.get_plain_text()


DESYNCS = {
    "shapes": (
        lambda: crypten.cryptensor(torch.ones(2 + 100 * rank())).get_plain_text(),
        r"(?s)int64\[2\].*int64\[102\]",
    ),
    "dtypes": (
        lambda: comm.get().all_reduce(torch.ones(2, dtype=[torch.int32, torch.float32][rank()])),
        "shape or dtype",
    ),
    "both are the root": (lambda: comm.get().broadcast(torch.ones(1), rank()), r"(?s)src=0.*src=1"),
    "neither is the root": (
        lambda: comm.get().broadcast(torch.ones(1), 1 - rank()),
        r"(?s)src=1.*src=0",
    ),
    "own dst": (lambda: secret().get_plain_text(dst=rank()), r"(?s)dst=0.*dst=1"),
    "early return": (lambda: rank() and comm.get().barrier(), "Rank 0 returned while rank 1 waits"),
    "both receive": (lambda: comm.get().recv(torch.ones(1), 1 - rank()), "wait for each other"),
    "never received": (lambda: rank() and comm.get().send(torch.ones(1), 0), "without receiving"),
    "unfit message": (
        lambda: comm.get().recv(torch.ones(3), 0) if rank() else comm.get().send(torch.ones(2), 1),
        r"(?s)float32\[2\].*float32\[3\]",
    ),
    "opened secrets": (lambda: [secret(), secret()][rank()].get_plain_text(), "different secrets"),
    "added secrets": (
        lambda: (secret() + [secret(), secret()][rank()]).get_plain_text(),
        "different secrets",
    ),
    "multiplied secrets": (
        lambda: [secret(), secret()][rank()].square().share,
        "different secrets",
    ),
    "compared secrets": (lambda: ([secret(), secret()][rank()] > 0).share, "different secrets"),
    "joined secrets": (
        lambda: crypten.cat([secret(), secret()][:: 1 - 2 * rank()]).get_plain_text(),
        "different secrets",
    ),
    "elements": (lambda: secret()[rank()].get_plain_text(), "different secrets"),
    "parts": (lambda: secret().split(1)[rank()].get_plain_text(), "different secrets"),
    "assignment": (assigned, "different secrets"),
    "sources": (lambda: secret(src=rank()).get_plain_text(), "same src"),
    "extra sharing": (extra_sharing, "different secrets"),
    "swallowed": (swallowed, "different secrets"),
    "added number": (lambda: (secret() + rank()).get_plain_text(), "different public values"),
    "factor": (lambda: (secret() * (rank() - 2)).relu().share, r"(?s)different public values.*mul"),
    "divisor": (lambda: (secret() / (rank() + 2)).get_plain_text(), "different public values"),
    "matrix": (
        lambda: (secret() @ torch.full((2, 2), rank() + 0.5)).get_plain_text(),
        "public values",
    ),
    "int or float": (lambda: (secret() * [2, 2.0][rank()]).get_plain_text(), "public values"),
    "range": (lambda: secret()[range(rank(), rank() + 1)].get_plain_text(), "different secrets"),
    "row or column": (
        lambda: (
            crypten.cryptensor(torch.eye(2)) * torch.ones([2, (2, 1)][rank()])
        ).get_plain_text(),
        "public values",
    ),
    "placeholder": (
        lambda: crypten.cryptensor(torch.ones(2 + rank(), 3 - rank())).view(6).get_plain_text(),
        "different secrets",
    ),
    "views": (
        lambda: crypten.cryptensor(torch.ones(6)).view(2 + rank(), -1)[1, 1].get_plain_text(),
        "different secrets",
    ),
    "broadcast": (
        lambda: (table() + secret().unsqueeze(rank())).get_plain_text(),
        "different secrets",
    ),
    "broadcast in place": (
        lambda: table().sub_(secret().view([(1, 2), (2, 1)][rank()])).get_plain_text(),
        "different secrets",
    ),
    "broadcast by a public term": (
        lambda: (secret().unsqueeze(rank()) + torch.zeros(2, 2)).get_plain_text(),
        "different secrets",
    ),
    "broadcast between reshapes": (
        lambda: (
            (table(12).view(2 + rank(), 2, -1) + table(6).view(2 + rank(), 1, -1))
            .flatten()
            .get_plain_text()
        ),
        "different secrets",
    ),
    "broadcast copy": (copied, "different secrets"),
    "write to a row": (
        lambda: written(lambda x: x[0], lambda row: row.mul_(2 + rank())),
        "different secrets|public values",
    ),
    "write to a view of a view": (
        lambda: written(lambda x: x.view(-1).split(2)[1], lambda part: part.add_(rank())),
        "public values",
    ),
    "write under a view": (
        lambda: written(lambda x: x, lambda x: x.mul_(2 + rank()), lambda _, sibling: sibling),
        "different secrets|public values",
    ),
    "copy to a view": (
        lambda: written(lambda x: x[0], lambda row: row.copy_([secret(), secret()][rank()])),
        "different secrets",
    ),
    "rows": (lambda: table(3 + rank(), 2).sum(0).get_plain_text(), "broadcast_size=True"),
    "precision": (lambda: secret(precision=16 + rank()).get_plain_text(), "rank 0: 16, rank 1: 17"),
    "config": (other_config, "precision"),
    "provider": (other_provider, "rank 0: TFP, rank 1: TTP"),
}


@pytest.mark.parametrize("case", DESYNCS)
def test_separate_ways_are_explained(warm, case):
    job, explanation = DESYNCS[case]
    with pytest.raises(DesyncError, match=explanation) as caught:
        warm().run(job)
    assert "test_checks.py:" in str(caught.value)


@pytest.mark.parametrize("transport", ["gloo", "shm"])
def test_the_error_shows_each_ranks_call_and_line(warm, transport):
    with pytest.raises(DesyncError) as caught:
        warm(3, transport=transport).run(one_rank_reveals)
    line = one_rank_reveals.__code__.co_firstlineno
    assert str(caught.value).splitlines()[:3] == [
        "the parties went separate ways at step 1",
        f"  rank 0  all_reduce int64[2]  test_checks.py:{line + 3}  price.get_plain_text()",
        f"  rank 1  barrier              test_checks.py:{line + 4}  comm.get().barrier()",
    ]
    assert caught.value.rank == 0


@pytest.mark.parametrize("transport", ["gloo", "shm"])
def test_two_ranks_in_a_deadlock_are_found_while_a_third_works(warm, transport):
    def job():
        if rank() == 2:
            time.sleep(600)
        comm.get().send(torch.ones(10_000_000), 1 - rank())

    with pytest.raises(DesyncError, match="wait for each other"):
        warm(3, transport=transport).run(job)


def test_loaded_shares_of_different_secrets_are_told_apart(warm, tmp_path):
    def job():
        mpcpack.save_shares([secret(), secret()], tmp_path)
        return mpcpack.load_shares(tmp_path)[rank()].get_plain_text()

    with pytest.raises(DesyncError, match="different secrets"):
        warm().run(job)


def test_correct_rank_dependent_code_and_a_slow_rank_stay_quiet(warm):
    def job():
        me = rank()
        inputs = [secret(me + 1.0, 0.0, src=src) for src in range(3)]
        total = sum(inputs[me:] + inputs[:me])
        if me == 1:
            time.sleep(0.7)
            total = total.clone().view(-1)
            (total * 5 + 1).neg()
        if me == 0:
            total.share += torch.tensor([0, 2**16])
        total[0] = total[0] + secret(float(me), src=2)[0]
        padded = crypten.cat([total, secret(0.0)])
        padded[2] = torch.tensor(7.0 if me == 0 else -1.0)
        return (padded * padded).get_plain_text(dst=1)

    nothing, result, _ = warm(3).run(job)
    assert nothing is None
    torch.testing.assert_close(result, torch.tensor([64.0, 1, 49]), atol=0.01, rtol=0)


def test_views_that_one_rank_only_reads_and_writes_to_copies_stay_quiet(warm):
    def job():
        x = table() + secret()
        if rank():
            x.t()[0].clone().mul_(5)
            x[[0]].add_(3)
        x[1].mul_(2)
        x.view(-1).add_(1)
        return x.get_plain_text().tolist()

    assert warm().run(job) == [[[2, 3], [3, 5]]] * 2


def test_terms_of_different_shapes_may_be_summed_in_any_order(warm):
    def job():
        row, column, one = secret(), secret().view(2, 1), secret(3.0)
        row = row.unsqueeze(0) if rank() else row
        terms = [row, 0.5, one, torch.ones(2), column, table(3, 2, 2)]
        return sum(terms[:: 1 - 2 * rank()]).get_plain_text()[0].tolist()

    assert warm().run(job) == [[[6.5, 7.5], [7.5, 8.5]]] * 2


def test_fingerprints_do_not_depend_on_secrets_or_shares(warm):
    def job(value):
        fingerprints.begin_job(0)  # as if both were the same job
        x = secret(value, -value)
        x[0] = torch.tensor(value)
        y = crypten.stack([x.relu(), (x * x).exp() / 2]).scatter(
            0, torch.tensor([[0, 1]]), torch.full((1, 2), value)
        )
        y.max().get_plain_text()
        return current_steps("").report().steps, fingerprints.recent_operands()

    assert warm().run(job, 1.0) == warm().run(job, 0.25)


def test_without_checks_the_garbage_comes_back_and_stray_messages_do_no_harm():
    with mpcpack.Parties(checks=False, timeout=60) as parties:
        garbage, _ = parties.run(lambda: [secret(), secret()][rank()].get_plain_text())
        assert garbage.abs().max() > 1e3
        parties.run(lambda: comm.get().broadcast(torch.ones(2).long(), rank()))
        assert parties.run(lambda: secret().get_plain_text().tolist()) == [[1, 2]] * 2

"""Each program runs on a torch tensor and on a secret, and all of its tensors must end up alike."""

import crypten
import pytest
import torch

X = torch.tensor([[3.0, -2.0], [-1.0, 4.0]])
PROGRAMS = [
    "y = x.t().contiguous().view(-1)",
    "x[:, 0].contiguous().zero_()",
    "m = (x > 0) * 1.0; m.diagonal().zero_()",
    "m = (x > 0) * 1.0; m[0][1] = 5.5",
    "m = (x > 0) * 1.0\nfor row in m: row /= 4",
    "s = x.sign(); v = s[1]; s.view(-1).mul_(0.5)",
    "x.detach().sub_(1)",
    "torch.detach(x)[0].sub_(1)",
    "i = torch.argmax(x[1]); x[i][1] = 7.0",
    "i = torch.argmax(x[1]); x[i] += 1; x[:, i].mul_(2)",
    "v = x[0]; x.unsqueeze_(0); x.zero_()",
    "x.data.clamp_(-1, 1)",
    "x.data.copy_(torch.ones(2, 2))",
    "x.data -= 0.5 * x.data",
    "x.data = x[0] * 2",
    "a = x.sum(); b = a.max(); b += 1",
    "n = x.long(); n[0, 0] = 2.7; n[1] = x[0] / 2",
    "m = x > 0; m[0] = x[1] * 0.5",
    "y = x[:0].var(1)",
    "y = (x > 0) % 2",
    "x[0] = 187.25; x[x.new_ones(2).bool()] = 1.0",
]


def tensors_after(program, make, reveal):
    names = {"torch": torch, "x": make(X.tolist())}
    exec(program, names)
    return {name: reveal(x).double() for name, x in names.items() if hasattr(x, "shape")}


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("engine", ["native", "crypten"])
def test_no_write_is_lost(warm, engine):
    def party():
        return {
            program: tensors_after(program, crypten.cryptensor, lambda x: x.get_plain_text())
            for program in PROGRAMS
        }

    expected = {program: tensors_after(program, torch.tensor, torch.clone) for program in PROGRAMS}
    torch.testing.assert_close(warm(2, engine=engine).run(party)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("engine", ["native", "crypten"])
def test_what_cannot_be_done_is_refused(warm, engine):
    def party():
        x = crypten.cryptensor(X)
        row = x[torch.argmax(x[1])]
        x += 1
        with pytest.raises(NotImplementedError, match="secret i"):
            row.zero_()
        with pytest.raises(TypeError, match=r"x\.share"):
            x.data = x.share
        with pytest.raises(RuntimeError, match="reduction dim"):
            x[:0].max()
        return x.get_plain_text()

    assert torch.equal(warm(2, engine=engine).run(party)[0], X + 1)


def test_a_state_dict_of_cryptens_stays_a_snapshot(warm):
    def party():
        layer = crypten.nn.Linear(1, 1).encrypt()
        before, saved = layer.weight.get_plain_text(), layer.state_dict()
        layer.weight.data += 1
        return (saved["weight"] - before).get_plain_text(), (layer.weight - before).get_plain_text()

    assert [each.item() for each in warm(2).run(party)[0]] == [0, 1]


def test_a_step_by_hand_leaves_a_weight_its_fractional_bits(warm):
    def party():
        weight = crypten.cryptensor(X, requires_grad=True)
        weight.sum().backward()
        weight.data -= 0.25 * weight.grad
        weight.data = weight.data - 0.25 * weight.grad
        return weight.encoder.scale, weight.grad.encoder.scale, weight.get_plain_text().tolist()

    assert warm(2).run(party)[0] == (2**16, 2**28, (X - 0.5).tolist())

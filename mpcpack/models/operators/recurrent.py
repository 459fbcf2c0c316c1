"""RNN, GRU and LSTM, whose activations, clipping and peepholes go beyond torch's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.models.operators.registry import OPERATORS, operator
from mpcpack.secret.arithmetic import add, matmul, mul, sub, transposed
from mpcpack.secret.comparisons import select
from mpcpack.secret.layout import concat, move_axis, narrow, permute, stack, unbind
from mpcpack.secret.values import Value

Name = Literal[
    "Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign",
    "Softplus",
]  # fmt: skip
Activation = Callable[[Value], Value]
State = list[Value]


class Lane(NamedTuple):
    """What one direction's cell needs."""

    weight: Value  # of the state
    bias: Value
    functions: list[Activation]
    peepholes: list[Value]
    linear_before_reset: int
    input_forget: bool

    def carry(self, hidden: Value) -> Value:
        return add(matmul(hidden, self.weight), self.bias)


def _blocks(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [narrow(x, -1, block * width, width) for block in range(count)]


def _rnn(lane: Lane, projected: Value, hidden: Value) -> State:
    return [lane.functions[0](add(projected, lane.carry(hidden)))]


def _gru(lane: Lane, projected: Value, hidden: Value) -> State:
    (f, g), carried = lane.functions, lane.carry(hidden)
    update, reset = _blocks(f(narrow(add(projected, carried), -1, 0, 2 * hidden.shape[-1])), 2)
    if lane.linear_before_reset:
        recalled = mul(reset, _blocks(carried, 3)[2])
    else:
        recalled = _blocks(lane.carry(mul(reset, hidden)), 3)[2]
    candidate = g(add(_blocks(projected, 3)[2], recalled))
    return [add(candidate, mul(update, sub(hidden, candidate)))]


def _lstm(lane: Lane, projected: Value, hidden: Value, memory: Value) -> State:
    f, g, h = lane.functions
    write, read, keep, candidate = _blocks(add(projected, lane.carry(hidden)), 4)
    if peep := lane.peepholes:
        write, keep = add(write, mul(peep[0], memory)), add(keep, mul(peep[2], memory))
    # One call for all three gates takes the rounds of one.
    write, shown, keep = _blocks(f(concat([write, read, keep], -1)), 3)
    keep = sub(1, write) if lane.input_forget else keep
    memory = add(mul(keep, memory), mul(write, g(candidate)))
    if peep:
        shown = f(add(read, mul(peep[1], memory)))
    return [mul(shown, h(memory)), memory]


def _activations(names: Sequence[str], **unused: list[float]) -> Iterator[Activation]:
    """Each function that has an alpha or a beta takes the next one."""
    for known in (OPERATORS[name] for name in names):
        given = {key: unused[key].pop(0) for key in known.attributes if unused[key]}
        yield partial(known.function, **given)


def _clipped(function: Activation, clip: float | None) -> Activation:
    return function if clip is None else lambda x: function(functional.hardtanh(x, -clip, clip))


def _unroll(
    cell: Callable[..., State],
    usual_activations: list[str],
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Tensor | None = None,
    initial_h: Value = None,
    initial_c: Value = None,
    peepholes: Value = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[Name] | None = None,
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
    layout: bool = False,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    """A cell takes a step's projected input and the state before it."""
    initial = [initial_h, initial_c] if cell is _lstm else [initial_h]
    if layout:
        x, *initial = (None if each is None else move_axis(each, 0, 1) for each in (x, *initial))
    zeros = torch.zeros(x.shape[1], r.shape[-1])
    settings = {"alpha": list(activation_alpha or ()), "beta": list(activation_beta or ())}
    functions = _activations(activations or usual_activations * 2, **settings)
    sequences, finals = [], []
    for number in range(len(w)):
        input_bias, state_bias = (0, 0) if bias is None else _blocks(unbind(bias)[number], 2)
        clips = [clip, clip, None][: len(usual_activations)]  # an LSTM's memory is not clipped
        own = [_clipped(next(functions), bound) for bound in clips]
        peep = [] if peepholes is None else _blocks(unbind(peepholes)[number], 3)
        weight = transposed(unbind(r)[number])
        lane = Lane(weight, state_bias, own, peep, linear_before_reset, input_forget)
        projected = unbind(add(matmul(x, transposed(unbind(w)[number])), input_bias))
        state = [zeros if given is None else unbind(given)[number] for given in initial]
        outputs = [zeros] * len(x)
        for time in range(len(x))[:: -1 if number or direction == "reverse" else 1]:
            new = cell(lane, projected[time], *state)
            outputs[time] = new[0]
            if lengths is not None and not (running := time < lengths[:, None]).all():
                outputs[time] = mul(new[0], running)
                new = [select(running, *pair) for pair in zip(new, state, strict=True)]
            state = new
        sequences.append(stack(outputs))
        finals.append(state)
    y, states = stack(sequences, 1), [stack(lanes) for lanes in zip(*finals, strict=True)]
    if layout:
        return permute(y, (2, 0, 1, 3)), *(move_axis(state, 0, 1) for state in states)
    return y, *states


_without_memory = partial(_unroll, initial_c=None, peepholes=None, input_forget=False)
operator("RNN", outputs=2)(partial(_without_memory, _rnn, ["Tanh"], linear_before_reset=0))
operator("GRU", outputs=2)(partial(_without_memory, _gru, ["Sigmoid", "Tanh"]))
operator("LSTM", outputs=3)(
    partial(_unroll, _lstm, ["Sigmoid", "Tanh", "Tanh"], linear_before_reset=0)
)

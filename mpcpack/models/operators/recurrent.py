"""RNN, GRU and LSTM, whose activations, clipping and peepholes go beyond torch's."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Literal, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor
from torch.nn import functional

from mpcpack.models.operators.registry import OPERATORS, Flag, operator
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


class Recurrence(TypedDict, total=False):
    activation_alpha: list[float]
    activation_beta: list[float]
    activations: list[Name]
    clip: float
    direction: Literal["forward", "reverse", "bidirectional"]
    hidden_size: int
    layout: Flag


class Lane(NamedTuple):
    """What one direction's cell needs."""

    number: int
    weight: Value  # of the state
    bias: Value
    functions: list[Activation]

    def carry(self, hidden: Value) -> Value:
        return add(matmul(hidden, self.weight), self.bias)


def _activations(usual: list[str], settings: Recurrence) -> Iterator[Activation]:
    unused = {key: list(settings.get(f"activation_{key}", [])) for key in ("alpha", "beta")}  # type: ignore[call-overload]
    for place, name in enumerate(settings.get("activations") or usual * 2):
        known, clip = OPERATORS[name], settings.get("clip")
        given = {key: unused[key].pop(0) for key in known.attributes if unused[key]}
        function = partial(known.function, **given)
        if clip is None or place % len(usual) == 2:  # an LSTM's memory is not clipped
            yield function
        else:
            yield lambda x, f=function, clip=clip: f(functional.hardtanh(x, -clip, clip))  # type: ignore[misc]


def _blocks(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [narrow(x, -1, block * width, width) for block in range(count)]


def _unroll(
    cell: Callable[[Value, State, Lane], State],
    usual_activations: list[str],
    operands: tuple[Value, ...],
    initial: State,
    settings: Recurrence,
) -> tuple[Value, ...]:
    """A cell takes a step's projected input and the state before it."""
    x, w, r, bias, lengths = operands
    if settings.get("layout"):
        x, *initial = (None if each is None else move_axis(each, 0, 1) for each in (x, *initial))
    zeros, functions = (
        torch.zeros(x.shape[1], r.shape[-1]),
        _activations(usual_activations, settings),
    )
    sequences, finals = [], []
    for number in range(len(w)):
        input_bias, state_bias = (0, 0) if bias is None else _blocks(unbind(bias)[number], 2)
        own = list(islice(functions, len(usual_activations)))
        lane = Lane(number, transposed(unbind(r)[number]), state_bias, own)
        projected = unbind(add(matmul(x, transposed(unbind(w)[number])), input_bias))
        state = [zeros if given is None else unbind(given)[number] for given in initial]
        outputs = [zeros] * len(x)
        for time in range(len(x))[:: -1 if number or settings.get("direction") == "reverse" else 1]:
            new = cell(projected[time], state, lane)
            outputs[time] = new[0]
            if lengths is not None and not (running := time < lengths[:, None]).all():
                outputs[time] = mul(new[0], running)
                new = [select(running, *pair) for pair in zip(new, state, strict=True)]
            state = new
        sequences.append(stack(outputs))
        finals.append(state)
    y, states = stack(sequences, 1), [stack(lanes) for lanes in zip(*finals, strict=True)]
    if settings.get("layout"):
        return permute(y, (2, 0, 1, 3)), *(move_axis(state, 0, 1) for state in states)
    return y, *states


@operator("RNN", outputs=2)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Tensor | None = None,
    initial_h: Value = None,
    **settings: Unpack[Recurrence],
) -> tuple[Value, ...]:
    def cell(projected: Value, state: State, lane: Lane) -> State:
        return [lane.functions[0](add(projected, lane.carry(state[0])))]

    return _unroll(cell, ["Tanh"], (x, w, r, bias, lengths), [initial_h], settings)


@operator("GRU", outputs=2)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Tensor | None = None,
    initial_h: Value = None,
    *,
    linear_before_reset: int = 0,
    **settings: Unpack[Recurrence],
) -> tuple[Value, ...]:
    def cell(projected: Value, state: State, lane: Lane) -> State:
        (f, g), carried = lane.functions, lane.carry(state[0])
        update, reset = _blocks(f(narrow(add(projected, carried), -1, 0, 2 * r.shape[-1])), 2)
        if linear_before_reset:
            recalled = mul(reset, _blocks(carried, 3)[2])
        else:
            recalled = _blocks(lane.carry(mul(reset, state[0])), 3)[2]
        candidate = g(add(_blocks(projected, 3)[2], recalled))
        return [add(candidate, mul(update, sub(state[0], candidate)))]

    return _unroll(cell, ["Sigmoid", "Tanh"], (x, w, r, bias, lengths), [initial_h], settings)


@operator("LSTM", outputs=3)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Tensor | None = None,
    initial_h: Value = None,
    initial_c: Value = None,
    peepholes: Value = None,
    *,
    input_forget: Flag = 0,
    **settings: Unpack[Recurrence],
) -> tuple[Value, ...]:
    def cell(projected: Value, state: State, lane: Lane) -> State:
        f, g, h = lane.functions
        write, read, keep, candidate = _blocks(add(projected, lane.carry(state[0])), 4)
        if peep := peepholes is not None and _blocks(unbind(peepholes)[lane.number], 3):
            write, keep = add(write, mul(peep[0], state[1])), add(keep, mul(peep[2], state[1]))
        # One call for all three gates takes the rounds of one.
        write, shown, keep = _blocks(f(concat([write, read, keep], -1)), 3)
        keep = sub(1, write) if input_forget else keep
        memory = add(mul(keep, state[1]), mul(write, g(candidate)))
        if peep:
            shown = f(add(read, mul(peep[1], memory)))
        return [mul(shown, h(memory)), memory]

    operands = x, w, r, bias, lengths
    return _unroll(cell, ["Sigmoid", "Tanh", "Tanh"], operands, [initial_h, initial_c], settings)

"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from mpcpack.models.operators.registry import OPERATORS, Flag, operator
from mpcpack.secret.arithmetic import add, matmul, mul, sub, transposed
from mpcpack.secret.comparisons import clamp, select
from mpcpack.secret.layout import concat, move_axis, narrow, permute, stack, take
from mpcpack.secret.values import Value

Direction = Literal["forward", "reverse", "bidirectional"]
Name = Literal[
    "Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign",
    "Softplus",
]  # fmt: skip
Activation = Callable[[Value], Value]
State = list[Value]
Cell = Callable[[Value, State], State]  # from a step's projected input and the state before it


def _activations(
    names: Sequence[str], alphas: list[float] | None, betas: list[float] | None
) -> Iterator[Activation]:
    unused = {"alpha": list(alphas or []), "beta": list(betas or [])}
    for name in names:
        known = OPERATORS[name]
        settings = {key: unused[key].pop(0) for key in known.attributes if unused[key]}
        yield partial(known.function, **settings)


def _clipped(activation: Activation, clip: float | None) -> Activation:
    return activation if clip is None else lambda x: activation(clamp(x, -clip, clip))


def _at(x: Value, index: int) -> Value:
    return take(x, 0, torch.tensor(index))


def _blocks(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [narrow(x, -1, block * width, width) for block in range(count)]


def _biases(bias: Value, lane: int, width: int) -> list[Value]:
    return [torch.zeros(width)] * 2 if bias is None else _blocks(_at(bias, lane), 2)


def _unroll(
    x: Value,
    w: Value,
    lengths: Tensor | None,
    initial: State,
    make_cell: Callable[[int], tuple[Cell, Value]],
    *,
    hidden: int,
    direction: Direction,
    layout: int,
) -> tuple[Value, ...]:
    """`make_cell` gives a lane's cell and the bias of its input. There is a lane per direction."""
    if layout:
        x = move_axis(x, 0, 1)
        initial = [None if state is None else move_axis(state, 0, 1) for state in initial]
    steps, batch = x.shape[:2]
    zeros = torch.zeros(batch, hidden)
    sequences, finals = [], []
    for lane in range(len(w)):
        cell, bias = make_cell(lane)
        projected = add(matmul(x, transposed(_at(w, lane))), bias)
        state = [zeros if given is None else _at(given, lane) for given in initial]
        outputs = [zeros] * steps
        for time in range(steps)[:: -1 if lane or direction == "reverse" else 1]:
            new = cell(_at(projected, time), state)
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


@operator("RNN", outputs=2)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Tensor | None = None,
    initial_h: Value = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[Name] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Flag = 0,
) -> tuple[Value, ...]:
    hidden = hidden_size or r.shape[-1]
    functions = _activations(activations or ["Tanh"] * 2, activation_alpha, activation_beta)

    def make_cell(lane: int) -> tuple[Cell, Value]:
        f, recurrence = _clipped(next(functions), clip), transposed(_at(r, lane))

        def cell(projected: Value, state: State) -> State:
            return [f(add(projected, matmul(state[0], recurrence)))]

        return cell, add(*_biases(bias, lane, hidden))

    return _unroll(
        x, w, lengths, [initial_h], make_cell, hidden=hidden, direction=direction, layout=layout
    )


@operator("GRU", outputs=2)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Tensor | None = None,
    initial_h: Value = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[Name] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Flag = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    hidden = hidden_size or r.shape[-1]
    names = activations or ["Sigmoid", "Tanh"] * 2
    functions = _activations(names, activation_alpha, activation_beta)

    def make_cell(lane: int) -> tuple[Cell, Value]:
        f, g = (_clipped(next(functions), clip) for _ in range(2))
        recurrence = transposed(_at(r, lane))
        input_bias, state_bias = _biases(bias, lane, 3 * hidden)

        def cell(projected: Value, state: State) -> State:
            carried = add(matmul(state[0], recurrence), state_bias)
            update, reset = _blocks(f(narrow(add(projected, carried), -1, 0, 2 * hidden)), 2)
            if linear_before_reset:
                recalled = mul(reset, _blocks(carried, 3)[2])
            else:
                recalled = matmul(mul(reset, state[0]), _blocks(recurrence, 3)[2])
                recalled = add(recalled, _blocks(state_bias, 3)[2])
            candidate = g(add(_blocks(projected, 3)[2], recalled))
            return [add(candidate, mul(update, sub(state[0], candidate)))]

        return cell, input_bias

    return _unroll(
        x, w, lengths, [initial_h], make_cell, hidden=hidden, direction=direction, layout=layout
    )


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
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[Name] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: Flag = 0,
    layout: Flag = 0,
) -> tuple[Value, ...]:
    hidden = hidden_size or r.shape[-1]
    names = activations or ["Sigmoid", "Tanh", "Tanh"] * 2
    functions = _activations(names, activation_alpha, activation_beta)

    def make_cell(lane: int) -> tuple[Cell, Value]:
        f, g, h = _clipped(next(functions), clip), _clipped(next(functions), clip), next(functions)
        recurrence = transposed(_at(r, lane))
        peep = None if peepholes is None else _blocks(_at(peepholes, lane), 3)

        def cell(projected: Value, state: State) -> State:
            write, read, keep, candidate = _blocks(add(projected, matmul(state[0], recurrence)), 4)
            if peep is not None:
                write, keep = add(write, mul(peep[0], state[1])), add(keep, mul(peep[2], state[1]))
            # One call for all three gates takes the rounds of one.
            write, shown, keep = _blocks(f(concat([write, read, keep], -1)), 3)
            keep = sub(1, write) if input_forget else keep
            memory = add(mul(keep, state[1]), mul(write, g(candidate)))
            if peep is not None:
                shown = f(add(read, mul(peep[1], memory)))
            return [mul(shown, h(memory)), memory]

        return cell, add(*_biases(bias, lane, 4 * hidden))

    initial = [initial_h, initial_c]
    return _unroll(
        x, w, lengths, initial, make_cell, hidden=hidden, direction=direction, layout=layout
    )

"""An LSTM with `proj_size`, which ONNX's own cannot express, as one step after another."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear


def _one_direction(
    x: Tensor, h: Tensor, c: Tensor, weights: Sequence[Tensor], backward: bool
) -> tuple[Tensor, Tensor, Tensor]:
    from_input, from_state, *biases, projection = weights
    input_bias, state_bias = biases or (None, None)
    order = slice(None, None, -1 if backward else 1)
    outputs = []
    for term in linear(x, from_input, input_bias).unbind(0)[order]:
        let_in, forget, new, let_out = (term + linear(h, from_state, state_bias)).chunk(4, -1)
        c = forget.sigmoid() * c + let_in.sigmoid() * new.tanh()
        h = linear(let_out.sigmoid() * c.tanh(), projection)
        outputs.append(h)
    return torch.stack(outputs[order]), h, c


def projected_lstm(
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Takes the arguments of torch.lstm, and returns None for any other LSTM."""
    if torch.is_tensor(state):  # the batch sizes of a packed sequence
        return None
    directions, each = 2 if bidirectional else 1, 5 if has_biases else 3
    if len(weights) != layers * directions * each:
        return None
    x = x.transpose(0, 1) if batch_first else x
    runs = []
    for index in range(layers * directions):
        own, backward = weights[index * each : (index + 1) * each], index % directions == 1
        runs.append(_one_direction(x, state[0][index], state[1][index], own, backward))
        if len(runs) % directions == 0:
            x = torch.cat([run[0] for run in runs[-directions:]], -1)
    _, hidden, cells = zip(*runs, strict=True)
    return x.transpose(0, 1) if batch_first else x, torch.stack(hidden), torch.stack(cells)

"""SGD, Adam and the clipping of gradients, each in the rounds that one parameter would take.

All parameters move as one flat vector, and a setting that differs among them is a public vector.
No scale holds the squares of both 1e-6 and 1e10, so Adam keeps the root of its second moment.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import crypten
import torch

from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.comparisons import absolute, less, maximum, select, when_negative
from mpcpack.secret.layout import clone, flat, pieces, stack, summed, unbind
from mpcpack.secret.powers import divide, sqrt
from mpcpack.secret.scales import reinterpret, with_bits
from mpcpack.secret.values import Secret, Value, fraction_bits, gradient_precision, is_secret

Settings = dict[str, Any]
State = dict[str, Any]


class _Entry(NamedTuple):
    parameter: Value
    settings: Settings
    state: State


def _fine(x: Value) -> Value:
    return with_bits(x, max(fraction_bits(x), gradient_precision())) if is_secret(x) else x


class _Batch:
    """Parameters that move together."""

    def __init__(self, entries: Sequence[_Entry]) -> None:
        self._entries = entries
        self.parameters = [entry.parameter for entry in entries]
        self._shapes = [parameter.shape for parameter in self.parameters]
        self.values = flat(self.parameters)
        grad = _fine(flat(parameter.grad for parameter in self.parameters))
        self.grad = self.times(grad, lambda group, _: -1 if group.get("maximize") else 1)

    def has(self, setting: str) -> bool:
        return any(entry.settings.get(setting) for entry in self._entries)

    def each(self, number: Callable[[Settings, State], float]) -> Any:
        numbers = [number(entry.settings, entry.state) for entry in self._entries]
        if len(set(numbers)) == 1:
            return numbers[0]
        sizes = torch.tensor([parameter.numel() for parameter in self.parameters])
        return torch.tensor(numbers, dtype=torch.float64).repeat_interleave(sizes)

    def times(self, x: Value, factor: Callable[[Settings, State], float]) -> Value:
        return mul(x, self.each(factor))

    def recall(self, name: str) -> Value:
        """Zeros where a parameter has no such state yet."""
        return flat(
            _fine(state[name]) if state.get(name) is not None else mul(_fine(parameter.grad), 0)
            for parameter, _, state in self._entries
        )

    def remember(self, name: str, vector: Value) -> Value:
        for entry, part in zip(self._entries, pieces(vector, self._shapes), strict=True):
            entry.state[name] = clone(part)
        return vector

    def move(self, direction: Value) -> None:
        rate = self.each(lambda group, _: float(group["lr"]))
        if is_secret(direction):  # one product both scales the step and gives it the weights' bits
            bits = fraction_bits(self.values) or fraction_bits(direction)
            rate = rate * 2.0 ** (bits - fraction_bits(direction))
            direction = reinterpret(direction, bits)
        moved = pieces(sub(self.values, mul(direction, rate)), self._shapes)
        for parameter, values in zip(self.parameters, moved, strict=True):
            parameter.copy_(values)

    def decay(self, is_decoupled: bool) -> Value:
        def rate(group: Settings, _: State) -> float:
            applies = bool(group.get("decoupled_weight_decay")) == is_decoupled
            return group.get("weight_decay", 0) if applies else 0

        return self.times(_fine(self.values), rate) if self.has("weight_decay") else 0


def _sgd(batch: _Batch) -> Value:
    grad = batch.grad
    if batch.has("threshold"):
        limit = batch.each(lambda group, _: group["threshold"])
        grad = mul(grad, less(absolute(grad), limit))
    grad = add(grad, batch.decay(False))
    if not batch.has("momentum"):
        return grad

    def taken(group: Settings, state: State) -> float:
        is_damped = group["momentum"] and state.get("momentum_buffer") is not None
        return 1 - group["dampening"] if is_damped else 1

    kept = batch.times(batch.recall("momentum_buffer"), lambda group, _: group["momentum"])
    velocity = batch.remember("momentum_buffer", add(kept, batch.times(grad, taken)))
    ahead = batch.times(velocity, lambda group, _: group["momentum"] if group["nesterov"] else 1)
    return add(ahead, batch.times(grad, lambda group, _: int(group["nesterov"])))


def _weights(moment: int, group: Settings, state: State) -> tuple[float, float]:
    """Of the old moment and of the new sample. The state is torch's over 1 - beta^step."""
    steps, beta = state.get("step", 0), float(group["betas"][moment])
    before = float((group | state)["betas"][moment])  # a scheduler may have changed it
    correction = 1 - beta ** (steps + 1)
    return (1 - before**steps) / correction, (1 - beta) / correction


def _adam(batch: _Batch) -> Value:
    def kept(moment: int) -> Any:
        return batch.each(lambda g, s: _weights(moment, g, s)[0] * float(g["betas"][moment]))

    def taken(moment: int) -> Any:
        return batch.each(lambda group, state: _weights(moment, group, state)[1])

    grad = add(batch.grad, batch.decay(False))
    mean = add(mul(batch.recall("mean"), kept(0)), mul(grad, taken(0)))
    # Only shares of a common size are squared. That size's error reaches just the root's change.
    root = batch.recall("root_mean_square")
    size = add(summed(mul(stack([root, absolute(grad)]), 0.5), 0), 2.0 ** -gradient_precision())
    shares = divide(stack([root, grad]), size)
    weights = torch.stack(torch.broadcast_tensors(*map(_as_row, (kept(1), taken(1)))))
    new_share = sqrt(summed(mul(mul(shares, shares), weights), 0))
    root = add(root, mul(sub(new_share, unbind(shares)[0]), size))
    batch.remember("mean", mean)
    batch.remember("root_mean_square", root)
    if batch.has("amsgrad"):
        peak = batch.times(batch.recall("max_root"), lambda g, s: _weights(1, g, s)[0] ** 0.5)
        peak = batch.remember("max_root", maximum(root, peak))
        root = select(torch.as_tensor(batch.each(lambda g, _: g["amsgrad"])).bool(), peak, root)
    ratio = divide(mean, add(root, batch.each(lambda group, _: group["eps"])))
    return add(ratio, batch.decay(True))


def _as_row(weight: Any) -> torch.Tensor:
    return torch.as_tensor(weight, dtype=torch.float64).reshape(-1)


def _numbered(optimizer: Any) -> list[tuple[Settings, Value]]:
    """The state is kept by a parameter's place in this list, as in a `state_dict`."""
    return [(group, each) for group in optimizer.param_groups for each in group["params"]]


def _descend(entries: Iterable[_Entry], direction: Callable[[_Batch], Value]) -> list[_Entry]:
    moving = [e for e in entries if e.parameter.grad is not None and e.parameter.numel()]
    with crypten.no_grad(), torch.no_grad():
        for is_encrypted in (True, False):
            if alike := [entry for entry in moving if is_secret(entry.parameter) == is_encrypted]:
                batch = _Batch(alike)
                batch.move(direction(batch))
    return moving


def step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
    """The step of an SGD, Adam or AdamW, from `torch.optim` or `crypten.optim`."""
    with crypten.enable_grad():
        loss = None if closure is None else closure()
    squared = getattr(optimizer, "square_threshold", None)
    extra = {} if squared is None else {"threshold": squared**0.5}
    entries = [
        _Entry(parameter, group | extra, _upgraded(optimizer.state[place]))
        for place, (group, parameter) in enumerate(_numbered(optimizer))
        if parameter.grad is not None
    ]
    is_adam = "betas" in optimizer.defaults
    for _, group, state in _descend(entries, _adam if is_adam else _sgd):
        if is_adam:
            state.update(step=state.get("step", 0) + 1, betas=tuple(group["betas"]))
    return loss


def update_parameters(
    model: Any, learning_rate: float, grad_threshold: float | None = None
) -> None:
    """Plain gradient descent. CrypTen drops gradients from 100 up, and here that is a choice."""
    settings = {"lr": learning_rate, "threshold": grad_threshold}
    _descend([_Entry(parameter, settings, {}) for parameter in model.parameters()], _sgd)


def _upgraded(state: State) -> State:
    """Earlier saves hold the second moments themselves."""
    for old, new in ("mean_square", "root_mean_square"), ("max_mean_square", "max_root"):
        if old in state:
            state[new] = sqrt(state.pop(old))
    return state


def load_state_dict(optimizer: Any, state_dict: dict[str, Any]) -> None:
    saved, parameters = state_dict["param_groups"], _numbered(optimizer)
    sizes = [[len(each["params"]) for each in groups] for groups in (saved, optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"The state has groups of {sizes[0]} parameters, not of {sizes[1]}.")
    name = "mean" if "betas" in optimizer.defaults else "momentum_buffer"
    states = {place: state for place, state in state_dict["state"].items() if state}
    for place, state in states.items():
        if name not in state or place not in range(len(parameters)):
            raise ValueError(f"This state is not that of {type(optimizer).__name__} on secrets.")
        if state[name].shape != parameters[place][1].shape:
            raise ValueError(
                f"Parameter {place} has the shape {list(parameters[place][1].shape)}, but its "
                f"state has {list(state[name].shape)}."
            )
    for group, settings in zip(optimizer.param_groups, saved, strict=True):
        group.update({key: value for key, value in settings.items() if key != "params"})
    optimizer.state = defaultdict(dict, {key: dict(each) for key, each in states.items()})


class Adam(crypten.optim.Optimizer, torch.optim.Adam):
    """`torch.optim.Adam`, which takes the same steps on plain parameters and on secret ones."""

    step = step
    load_state_dict = load_state_dict


class AdamW(Adam, torch.optim.AdamW):
    """Likewise `torch.optim.AdamW`."""


def _rewrite_gradients(grads: list[Value], vector: Secret) -> None:
    with crypten.no_grad():
        for grad, part in zip(grads, pieces(vector, [grad.shape for grad in grads]), strict=True):
            grad.copy_(part)


def clip_grad_norm_(
    parameters: list[Any],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Value:
    """The norm stays secret. It is always finite, and all gradients are scaled at once."""
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not grads:
        return crypten.cryptensor(torch.tensor(0.0))
    vector = flat(grads)
    norm = torch.linalg.vector_norm(vector, float(norm_type))
    if math.isinf(max_norm):
        return norm
    is_over, excess = when_negative(sub(float(max_norm), norm))
    # Dividing last keeps the digits that a small factor would lose.
    clipped = (
        divide(vector, sub(1, divide(excess, float(max_norm)))) if max_norm else mul(vector, 0)
    )
    _rewrite_gradients(grads, select(is_over, clipped, vector))
    return norm


def clip_grad_value_(parameters: list[Any], clip_value: float, foreach: bool | None = None) -> None:
    if grads := [parameter.grad for parameter in parameters if parameter.grad is not None]:
        _rewrite_gradients(grads, flat(grads).clamp(-float(clip_value), float(clip_value)))

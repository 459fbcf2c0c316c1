"""Adam, and the clipping of gradients.

Fixed point holds neither the square of a gradient of 0.001 nor a thousandth of that. So the moments
have twice the fractional bits, are kept with their bias removed, and are squared exactly.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import crypten
import torch

from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.comparisons import maximum, select, when_negative
from mpcpack.secret.powers import divide, sqrt
from mpcpack.secret.values import Value, fixed, is_secret, precision, reinterpret

_WEIGHT_BITS = 28
_MOMENTS = ("mean", "mean_square", "max_mean_square")


def _shifted(whole: Value, bits: int) -> Value:
    """A whole secret over 2^bits, rounded at random."""
    return reinterpret(reinterpret(whole, precision()).div(2**bits), 0)


def _part_of(whole: Value, weight: float) -> Value:
    """A weight of at most one times a whole secret, which may be too large for a plain product."""
    if weight == 1:
        return whole
    factor, high = round(weight * 2**_WEIGHT_BITS), _shifted(whole, _WEIGHT_BITS)
    low = sub(whole, high.mul(2**_WEIGHT_BITS))
    return add(high.mul(factor), _shifted(low.mul(factor), _WEIGHT_BITS))


def _ratio(mean: Value, mean_square: Value, eps: float) -> Value:
    """mean / (sqrt(mean_square) + eps), of whole secrets with twice the fractional bits."""
    bits = precision()
    half, drop = bits // 2, 10
    # Read as fixed point, each is 2^bits too large. A large pair is first made smaller.
    square = maximum(mean_square, 1)
    pair = _shifted(mean, bits - half), _shifted(square, 1) if bits % 2 else square
    changes = [sub(_shifted(part, drop * power), part) for power, part in enumerate(pair, 1)]
    is_large, _, *changes = when_negative(sub(2 ** (bits + 24), square), *changes)
    top, bottom = (reinterpret(add(*both), bits) for both in zip(pair, changes, strict=True))
    guards = (round(eps * 2 ** (half + bits - shift)) / 2**bits for shift in (drop, 0))
    return divide(top, add(sqrt(bottom), select(is_large, *guards)))


class Adam(crypten.optim.Optimizer):
    """`torch.optim.Adam` for secret parameters. Gradients must stay under 32,768 in size.

    `state_dict()` holds shares, for `mpcpack.save_shares`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        for name, value in {"lr": lr, "eps": eps, "weight_decay": weight_decay}.items():
            if not value >= 0:
                raise ValueError(f"{name} must not be negative, but it is {value}.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 up to 1, not {betas}.")
        defaults = {
            "lr": lr,
            "betas": tuple(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _numbered(self) -> list[tuple[dict[str, Any], Any]]:
        """The state is kept by a parameter's place in this list."""
        return [(group, each) for group in self.param_groups for each in group["params"]]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved, parameters = state_dict["param_groups"], self._numbered()
        sizes = [
            [len(group["params"]) for group in groups] for groups in (saved, self.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise ValueError(f"The state has groups of {sizes[0]} parameters, not of {sizes[1]}.")
        for place, state in state_dict["state"].items():
            if "mean" not in state:
                raise ValueError("This state is not that of crypten.optim.Adam or AdamW.")
            if state["mean"].shape != parameters[place][1].shape:
                raise ValueError(
                    f"Parameter {place} has the shape {list(parameters[place][1].shape)}, but its "
                    f"state has {list(state['mean'].shape)}."
                )
        for group, settings in zip(self.param_groups, saved, strict=True):
            group.update({key: value for key, value in settings.items() if key != "params"})
        self.state = defaultdict(
            dict, {key: dict(each) for key, each in state_dict["state"].items()}
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with crypten.enable_grad():
            loss = None if closure is None else closure()
        # Parameters that are at the same step move together, in the rounds of one.
        batches = defaultdict(list)
        for place, (group, parameter) in enumerate(self._numbered()):
            if parameter.grad is not None and parameter.numel():
                state = self.state[place]
                if state and is_secret(state["mean"]) != is_secret(parameter):
                    state.clear()  # the model was encrypted or decrypted since
                batches[id(group), state.get("step", 0), is_secret(parameter)].append(
                    (group, parameter, state)
                )
        with crypten.no_grad(), torch.no_grad():
            for batch in batches.values():
                groups, parameters, states = zip(*batch, strict=True)
                _step(groups[0], parameters, states)
        return loss


class AdamW(Adam):
    """`torch.optim.AdamW` for secret parameters."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        settings = lr, betas, eps, weight_decay, amsgrad
        super().__init__(params, *settings, maximize=maximize, decoupled_weight_decay=True)


def _flat(tensors: Iterable[Value]) -> Value:
    parts = [tensor.reshape(-1) for tensor in tensors]
    return crypten.cat(parts, 0)


def _step(group: dict[str, Any], parameters: Any, states: Any) -> None:
    values, grad = _flat(parameters), fixed(_flat(each.grad for each in parameters))
    grad = -grad if group["maximize"] else grad
    lr, decay = float(group["lr"]), group["weight_decay"]
    if decay and group["decoupled_weight_decay"]:
        values = sub(values, mul(values, lr * decay))
    elif decay:
        grad = add(grad, mul(values, decay))

    count, bits = states[0].get("step", 0) + 1, precision()
    part_of: Callable[[Value, float], Value]
    if secret := is_secret(grad):
        whole = reinterpret(grad, 0)
        samples, part_of = [whole.mul(2**bits), whole.mul(whole)], _part_of
    else:  # as in the plain run of `compare`
        samples, part_of = [grad, grad * grad], mul
    old = {name: _flat(state[name] for state in states) for name in _MOMENTS if name in states[0]}
    old = {name: reinterpret(moment, 0) if secret else moment for name, moment in old.items()}
    before = states[0].get("betas", group["betas"])
    new = {}
    for name, sample, beta, previous in zip(
        _MOMENTS, samples, group["betas"], before, strict=False
    ):
        # The state is torch's over 1 - beta^step, and a scheduler may have changed beta since.
        kept = beta * (1 - previous ** (count - 1)) / (1 - beta**count)
        new[name] = part_of(sample, (1 - beta) / (1 - beta**count))
        if name in old:
            new[name] = add(new[name], part_of(old[name], kept))
    spread = new["mean_square"]
    if group["amsgrad"]:
        if "max_mean_square" in old:
            kept = (1 - before[1] ** (count - 1)) / (1 - group["betas"][1] ** count)
            spread = maximum(spread, part_of(old["max_mean_square"], kept))
        new["max_mean_square"] = spread
    if secret:
        ratio = _ratio(new["mean"], spread, group["eps"])
        new = {name: reinterpret(moment, 2 * bits) for name, moment in new.items()}
    else:
        ratio = new["mean"] / (spread.sqrt() + group["eps"])
    values, start = sub(values, mul(ratio, lr)), 0
    for parameter, state in zip(parameters, states, strict=True):
        part = slice(start, start := start + parameter.numel())
        parameter.copy_(values[part].reshape(parameter.shape))
        state.update({name: new[name][part].reshape(parameter.shape).clone() for name in new})
        state.update(step=count, betas=tuple(group["betas"]))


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
    flat = _flat(grads)
    norm = torch.linalg.vector_norm(flat, float(norm_type))
    if math.isinf(max_norm):
        return norm
    is_over, excess = when_negative(sub(float(max_norm), norm))
    # Dividing last keeps the digits that a small factor would lose.
    clipped = divide(flat, sub(1, mul(excess, 1 / float(max_norm)))) if max_norm else mul(flat, 0)
    flat = add(flat, mul(sub(clipped, flat), is_over))
    for grad, part in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
        grad.copy_(part.reshape(grad.shape))
    return norm


def clip_grad_value_(parameters: list[Any], clip_value: float, foreach: bool | None = None) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.clamp_(-float(clip_value), float(clip_value))

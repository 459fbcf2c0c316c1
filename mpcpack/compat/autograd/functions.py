"""A program's own `torch.autograd.Function`, applied to secrets."""

from typing import Any

import torch
from crypten import CrypTensor
from torch.autograd import function

from mpcpack.compat.autograd import views
from mpcpack.compat.autograd.graph import Node, is_recording, needs_gradient, secret_like
from mpcpack.compat.dtypes import label_of, set_dtype
from mpcpack.compat.patching import Patch

_functions = Patch("custom-functions", "A torch.autograd.Function's backward never ran on secrets.")


class _Context(function.FunctionCtx):
    to_save: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()
    dirty_tensors: tuple[Any, ...] = ()
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def _attached(kind: Any, context: _Context, args: tuple[Any, ...], result: CrypTensor) -> Any:
    shapes = [arg.shape if needs_gradient(arg) else None for arg in args]

    def gradients(grad: CrypTensor) -> list[CrypTensor]:
        parts = kind.backward(context, grad.clone())  # it may compute in what it is given
        parts = parts if isinstance(parts, tuple | list) else [parts]
        if len(parts) < len(shapes):
            raise RuntimeError(
                f"{kind.__name__}.backward gave {len(parts)} gradients for {len(shapes)} inputs."
            )
        return [
            secret_like(grad, torch.zeros(shape) if part is None else part).sum_to_size(shape)
            for shape, part in zip(shapes, parts, strict=False)
            if shape is not None
        ]

    output = set_dtype(result.shallow_copy(), label_of(result))
    operands = filter(needs_gradient, args)
    output.grad_fn = Node.of_formula(kind.__name__, gradients, operands, context.to_save)
    output.requires_grad = True
    return views.link(result, output, detached=True)


def _apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(arg, CrypTensor) for arg in args):
        return super(function._SingleLevelFunction, kind).apply(*args, **kwargs)
    context = _Context()
    context.needs_input_grad = tuple(is_recording() and needs_gradient(arg) for arg in args)
    with torch.no_grad():
        if kind.setup_context is function._SingleLevelFunction.setup_context:
            results = kind.forward(context, *args, **kwargs)
        else:
            kind.setup_context(context, args, results := kind.forward(*args, **kwargs))
    if not any(context.needs_input_grad):
        return results
    if isinstance(results, tuple) or context.dirty_tensors:
        raise NotImplementedError(
            f"{kind.__name__} cannot record a gradient of secrets: its forward must return one "
            "tensor, and write to none of its inputs. Make a Function for each result."
        )
    if any(results is constant for constant in context.non_differentiable):
        return results
    return _attached(kind, context, args, secret_like(next(filter(needs_gradient, args)), results))


# Beneath Function.apply, so that it holds for an `apply` that was already bound to a name.
_functions.sets(function._SingleLevelFunction, apply=classmethod(_apply))

"""An operator is a function, and its signature is its whole declaration.

- Positional parameters are the inputs. One annotated `Tensor` must be public; any other may be
  secret. An optional input that is left out arrives as None.
- Keyword-only parameters are the attributes, each of the type of its annotation or its default. A
  `Literal` lists the supported settings, and a `bool` is ONNX's 0 or 1. Any other attribute or
  setting is refused when the model is converted, so none is ignored. A TypedDict behind `**`
  declares optional attributes that several operators have.
- A keyword-only `context` receives the Context. What a `partial` has bound is left out.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class Context(NamedTuple):
    training: bool
    encrypted: bool
    outputs: int  # how many the graph names
    statistics: Sequence[Any]  # the modules that hold a BatchNormalization's mean and variance


class Operator:
    def __init__(self, function: Callable[..., Any], outputs: int | None = 1) -> None:
        self.function, self.outputs = function, outputs
        declared, bound = inspect.signature(function).parameters, getattr(function, "keywords", ())
        parameters = {name: p for name, p in declared.items() if name not in bound}
        self.wants_context = parameters.pop("context", None) is not None
        self.inputs = [p for p in parameters.values() if p.kind < p.KEYWORD_ONLY]
        self.attributes: dict[str, Any] = {}  # their types
        for name, p in parameters.items():
            if p.kind is p.VAR_KEYWORD:
                self.attributes |= get_args(p.annotation)[0].__annotations__
            elif p.kind is p.KEYWORD_ONLY:
                self.attributes[name] = type(p.default) if p.annotation is p.empty else p.annotation
        self._needed = {name for name, p in parameters.items() if p.default is p.empty}

    def public_input(self, position: int) -> str | None:
        """The name of the input at this position, if it must be public."""
        parameter = self.inputs[min(position, len(self.inputs) - 1)]
        return parameter.name if parameter.annotation in (Tensor, Tensor | None) else None

    def objections(self, inputs: int, outputs: int, attributes: Mapping[str, Any]) -> Iterator[str]:
        try:
            inspect.Signature(self.inputs).bind(*range(inputs))
        except TypeError:
            yield f"{inputs} inputs are not supported"
        if self.outputs is not None and outputs > self.outputs:
            yield f"{outputs} outputs are not supported"
        for name in self.attributes:
            if name in self._needed and name not in attributes:
                yield f"the attribute {name} is missing"
        for name, setting in attributes.items():
            if name not in self.attributes:
                yield f"the attribute {name} is not supported"
            elif not _allows(self.attributes[name], setting):
                yield f"{name}={setting!r:.60} is not supported"


def _allows(kind: Any, setting: Any) -> bool:
    if kind is bool or get_origin(kind) is Literal:
        return isinstance(setting, int | str) and setting in (get_args(kind) or (0, 1))
    if get_origin(kind) is list:
        return isinstance(setting, list) and all(_allows(get_args(kind)[0], s) for s in setting)
    if options := get_args(kind):
        return any(_allows(option, setting) for option in options if option is not type(None))
    return isinstance(setting, int | float if kind is float else kind)


OPERATORS: dict[str, Operator] = {}


def operator(name: str, outputs: int | None = 1) -> Callable[[Function], Function]:
    """Registers a function. With several `outputs` (None for any number) it returns a tuple."""

    def register(function: Function) -> Function:
        OPERATORS[name] = Operator(function, outputs)
        return function

    return register


def operators(**functions: Callable[..., Any]) -> None:
    """Registers functions of one output each."""
    OPERATORS.update((name, Operator(function)) for name, function in functions.items())

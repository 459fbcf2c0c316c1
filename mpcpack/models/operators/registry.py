"""An operator is a function, and its signature is its whole declaration.

- Positional parameters are the inputs. One annotated `Tensor` must be public; a `Value` may be
  secret. An optional input that is left out arrives as None.
- Keyword-only parameters are the attributes. A `Literal` lists the supported settings. Any other
  attribute or setting is refused when the model is converted, so none is ignored. A TypedDict
  behind `**` declares optional attributes that several operators have.
- A keyword-only `context` receives the Context.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = list[int] | None
Flag = Literal[0, 1]


@dataclass(frozen=True)
class Context:
    training: bool
    encrypted: bool
    outputs: int
    """How many outputs the graph names."""
    statistics: tuple[Any, Any] | None
    """The modules that hold a BatchNormalization's running mean and variance."""


class Operator:
    def __init__(self, function: Callable[..., Any], outputs: int | None) -> None:
        self.function = function
        self.outputs = outputs
        parameters = dict(inspect.signature(function).parameters)
        self.wants_context = parameters.pop("context", None) is not None
        self.attributes = {n: p for n, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
        self.inputs = [p for p in parameters.values() if p.kind < p.KEYWORD_ONLY]
        for shared in (p for p in parameters.values() if p.kind is p.VAR_KEYWORD):
            for name, kind in get_args(shared.annotation)[0].__annotations__.items():
                self.attributes[name] = shared.replace(
                    kind=shared.KEYWORD_ONLY, annotation=kind, default=None
                )

    def public_input(self, position: int) -> str | None:
        """The name of the input at this position, if it must be public."""
        if not self.inputs:
            return None
        parameter = self.inputs[min(position, len(self.inputs) - 1)]
        return parameter.name if parameter.annotation in (Tensor, Tensor | None) else None

    def objections(self, inputs: int, outputs: int, attributes: Mapping[str, Any]) -> Iterator[str]:
        variadic = any(p.kind is p.VAR_POSITIONAL for p in self.inputs)
        needed = sum(p.default is p.empty and p.kind is not p.VAR_POSITIONAL for p in self.inputs)
        if inputs < needed or (inputs > len(self.inputs) and not variadic):
            yield f"{inputs} inputs are not supported"
        if self.outputs is not None and outputs > self.outputs:
            yield f"{outputs} outputs are not supported"
        for name, parameter in self.attributes.items():
            if name not in attributes and parameter.default is parameter.empty:
                yield f"the attribute {name} is missing"
        for name, setting in attributes.items():
            if name not in self.attributes:
                yield f"the attribute {name} is not supported"
            elif not _allows(self.attributes[name].annotation, setting):
                yield f"{name}={setting!r:.60} is not supported"


def _allows(annotation: Any, setting: Any) -> bool:
    if get_origin(annotation) is Literal:
        return isinstance(setting, int | str) and setting in get_args(annotation)
    if get_origin(annotation) is list:
        (item,) = get_args(annotation)
        return isinstance(setting, list) and all(_allows(item, entry) for entry in setting)
    if options := get_args(annotation):
        return any(_allows(option, setting) for option in options if option is not type(None))
    return isinstance(setting, int | float if annotation is float else annotation)


OPERATORS: dict[str, Operator] = {}


def operator(name: str, outputs: int | None = 1) -> Callable[[Function], Function]:
    """Registers a function. With several `outputs` (None for any number) it returns a tuple."""

    def register(function: Function) -> Function:
        OPERATORS[name] = Operator(function, outputs)
        return function

    return register

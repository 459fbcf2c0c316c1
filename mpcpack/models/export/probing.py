"""Checks an export against torch, in plaintext, since exporters go wrong without any sign.

They drop settings that ONNX lacks, and they trace a loop over time steps as a constant.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from mpcpack.errors import ConversionError
from mpcpack.models import signatures
from mpcpack.models.export.intercepting import named_layer, quietly
from mpcpack.models.export.tracing import Traceable
from mpcpack.models.graph import ConvertedModel


def _close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not actual.numel():
        return actual.shape == expected.shape
    actual, expected = (x.double().nan_to_num(0, 0, 0) for x in (actual, expected))
    return bool((actual - expected).abs().max() <= 2e-3 * expected.abs().max() + 1e-4)


class Probes:
    """The checks of one export, which gets the original's signature and evaluation mode."""

    def __init__(self, original: Traceable, converted: ConvertedModel) -> None:
        exported = dict(zip(original.output_names, converted.output_names, strict=False))
        notes = {
            "inputs": [[name, list(x.shape)] for name, x in original.inputs.items()],
            "arguments": original.arguments,
            "result": signatures.renamed(original.result, exported),
        }
        self._original, self._converted = original, converted.take_notes(notes)
        self._trials = original.other_inputs()
        names = converted.program.outputs[len(original.output_names) :]
        self._conditions = dict(zip(names, original.findings.conditions, strict=True))

    def _agrees(self, inputs: list[Tensor]) -> bool | None:
        """None if torch itself does not take these inputs, or gives a random result."""
        with torch.no_grad(), quietly():
            generator = torch.get_rng_state()
            try:
                expected = self._original.run(inputs)
            except Exception:  # the user's own code, which may refuse in any way
                return None
            if not torch.equal(generator, torch.get_rng_state()):
                return None
            try:
                found = self._evaluate(inputs)
            except (ValueError, IndexError, RuntimeError):
                return False
        if not all(map(_close, found, expected)):
            return False
        for name, held in zip(self._converted.program.outputs, found, strict=True):
            condition = self._conditions.get(name)
            if condition and not held and (condition.is_branch or self._trials):
                del self._conditions[name]  # the other branch computes the same
        return True

    def _evaluate(self, inputs: list[Tensor], **weights: Tensor) -> list[Tensor]:
        named = dict(zip(self._converted.input_names, inputs, strict=True))
        values = self._converted.evaluate(named | weights)
        return [values[name] for name in self._converted.program.outputs]

    def _examples(self, names: Container[str] = (), axis: int = 0, size: int = 0) -> list[Tensor]:
        """Inputs like the dummy's, those of these names with another size along an axis.

        Floats are drawn afresh, since a dummy is often torch.empty(). Integers may be indices.
        """
        examples = []
        for name, x in self._original.inputs.items():
            x = x.index_select(axis, torch.arange(size) % x.shape[axis]) if name in names else x
            examples.append(torch.rand_like(x) if x.is_floating_point() else x.clone())
        return examples

    def check_faithful(self) -> None:
        if self._agrees(self._examples()) is False:
            raise ConversionError(
                "Torch's ONNX export of this model computes something else than the model does. "
                "Either a layer has a setting that the exporter drops, such as AvgPool2d's "
                "divisor_override with ceil_mode, or the model changes its own state when it is "
                "called. Convert its layers one by one to find which."
            )
        if not all(map(self._agrees, self._trials)):
            raise ConversionError(
                "Torch's ONNX export of this model is right only for the sizes that it was traced "
                "with. A newer torch or transformers may export it for all."
            )

    def pin_baked_sizes(self) -> None:
        """Makes the model refuse another size for each axis along which it departs from torch.

        Inputs that agree in the size of an axis, as ids and their mask do, are varied together.
        """
        groups = defaultdict(list)
        for name, example in self._original.inputs.items():
            for axis, size in enumerate(example.shape):
                groups[axis, size].append(name)
        for (axis, size), names in groups.items():
            if size and not self._trials and self._is_baked(names, axis, size):
                for entry in self._converted.program.inputs:
                    entry.pinned = sorted(entry.pinned + [axis] * (entry.name in names))

    def _is_baked(self, names: list[str], axis: int, size: int) -> bool:
        def agrees_at(other: int) -> bool | None:
            return self._agrees(self._examples(names, axis, other))

        if size > 1 and self._conditions:
            agrees_at(1)  # many models take a short cut there
        larger = (each for each in map(agrees_at, sorted({size + 1, 2 * size})) if each is not None)
        edges = {n for name in names for n in self._original.findings.edges.get((name, axis), ())}
        return not next(larger, True) or False in map(agrees_at, edges)

    def limits(self) -> Iterator[list[str]]:
        for name, condition in self._conditions.items():
            reason = (
                f"With inputs of these sizes, {named_layer(condition.layer)} may take another "
                "path than it did for dummy_input. Convert the model again with a dummy_input of "
                "these sizes, or run the torch module itself with mpcpack.encrypt_module()."
            )
            yield ["size", name, reason]
        layers = " and ".join(map(named_layer, self._original.findings.own_gradients))
        for name in sorted(self._wrong_gradients()) if layers else ():
            reason = (
                f"The gradient of {name} depends on a custom autograd.Function, a hook or "
                f"scale_grad_by_freq in {layers}, which a converted model cannot keep. Write it "
                "with detach(), or train the torch module itself with mpcpack.encrypt_module()."
            )
            yield ["gradient", name, reason]
        for name in self._original.findings.other_in_training:
            reason = (
                f"In training mode, {named_layer(name)} does something else than its trace in "
                "evaluation mode shows, as with `if self.training`, dropout between recurrent "
                "layers or an InstanceNorm's track_running_stats. Call eval() on the model, or "
                "train the torch module itself with mpcpack.encrypt_module()."
            )
            yield ["training", name, reason]

    def _wrong_gradients(self) -> set[str]:
        """The inputs and weights whose gradients are not torch's, at small or large values."""
        held = self._converted.weights()
        own = {n: x for n, x in self._original.root.named_parameters() if n in held}
        wrong = set()
        for scale in (1, 100):
            inputs = [
                ((x - 0.5) * scale).requires_grad_() if x.is_floating_point() else x
                for x in self._examples()
            ]
            sources = own | dict(zip(self._converted.input_names, inputs, strict=True))
            sources = {name: x for name, x in sources.items() if x.requires_grad}
            with quietly():
                try:
                    expected = _gradients(self._original.run(inputs), sources, scale)
                except Exception:  # the user's own backward
                    return set(sources)
            found = _gradients(self._evaluate(inputs, **own), sources, scale)
            wrong |= {name for name in sources if not _close(found[name], expected[name])}
        return wrong


def _gradients(outputs: Iterable[Tensor], sources: dict[str, Tensor], scale: int) -> Any:
    generator = torch.Generator().manual_seed(0)
    noises = [(y, torch.randn(y.shape, generator=generator) * scale) for y in outputs]
    if terms := [(y * noise).sum() for y, noise in noises if y.requires_grad]:
        torch.stack(terms).sum().backward()
    found = {n: torch.zeros_like(x) if x.grad is None else x.grad for n, x in sources.items()}
    for source in sources.values():
        source.grad = None
    return found

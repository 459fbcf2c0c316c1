"""Turns ONNX into a ConvertedModel, or says all that stands in the way."""

from collections import Counter
from collections.abc import Mapping, Sequence

from onnx import ModelProto
from torch import Tensor

from mpcpack.models.graph import ConvertedModel
from mpcpack.models.onnx import caching
from mpcpack.models.onnx.fusing import fuse
from mpcpack.models.onnx.reading import Reading, unused_name
from mpcpack.models.onnx.secrecy import Role, Secrecy, expand_learned_fills
from mpcpack.models.program import ALWAYS, Program, refusal


def _prune(reading: Reading) -> None:
    """Drops the steps, and the trailing outputs, that nothing reads."""
    needed, kept = set(reading.outputs), []
    for step in reversed(reading.steps):
        if needed.intersection(step.outputs):
            while step.op not in ("Split", "If") and step.outputs[-1] not in needed:
                step.outputs.pop()
            needed.update(filter(None, step.inputs), step.guards)
            kept.append(step)
    reading.steps = kept[::-1]
    reading.tensors = {name: x for name, x in reading.tensors.items() if name in needed}


def _untie_equal_weights(reading: Reading) -> None:
    """Exporters store equal tensors once, such as fresh BatchNorms' ones. Training parts them."""

    def copy(name: str, new: str) -> None:
        reading.tensors[new] = reading.tensors[name].clone()
        reading.stored.add(new)

    for step in list(reading.steps):
        if step.op == "Identity" and step.inputs[:1] and step.inputs[0] in reading.stored:
            copy(step.inputs[0], step.outputs[0])
            reading.steps.remove(step)
    readers = Counter(name for step in reading.steps for name in step.inputs)
    for step in reading.steps:
        for position, name in enumerate(step.inputs if step.op == "BatchNormalization" else ()):
            if position and name in reading.stored and readers[name] > 1:
                readers[name] -= 1
                step.inputs[position] = unused_name(name, set(reading.tensors))
                copy(name, step.inputs[position])


def _pin_baked_batch(program: Program) -> None:
    """A file exported for one batch size may reshape to it, and so mangle any other."""
    targets = [program.constants.get(s.inputs[1]) for s in program.steps if s.op == "Reshape"]
    baked = {int(target[0]) for target in targets if target is not None and len(target) > 1}
    for entry in program.inputs:
        if entry.shape and len(entry.shape) > 1 and entry.shape[0] in baked - {0}:
            entry.pinned = [0]


def _exported_mode(program: Program) -> bool:
    """Whether the graph was exported for training. From here on Dropout follows the model."""
    training = False
    for step in program.steps:
        mode = step.inputs[2:] if step.op == "Dropout" else None
        if mode and mode[0] not in (ALWAYS, *program.arguments):
            training |= bool(program.constants.get(step.inputs.pop(), False))
        elif step.op == "BatchNormalization":
            training |= bool(step.attributes.get("training_mode"))
    return training


def import_onnx(
    model: ModelProto,
    names: Mapping[str, str] | None = None,
    roles: Mapping[str, Role] | None = None,
    held: Mapping[str, Tensor] | None = None,
    also: Sequence[str] = (),
) -> ConvertedModel:
    """For a model exported just now, `names` maps initializers to torch's names, with `roles`.

    `held` has the weights that were exported as inputs, to spare the copies that ONNX would make.
    `also` names further values to compute.
    """
    reading = Reading(model, names or {}, held or {})
    reading.outputs += also
    if names is None:
        _untie_equal_weights(reading)
    fuse(reading, roles)
    caches = {name for name, role in (roles or {}).items() if role == "cache"}
    caching.multiply_caches_directly(reading, caches)
    _prune(reading)
    caching.keep_caches_in_blocks(reading, caches)
    expand_learned_fills(reading)
    secrecy = Secrecy(reading, roles)
    tensors = reading.tensors
    weights = {name: t for name, t in tensors.items() if secrecy.is_weight(name, t)}
    results = [["tensor", name] for name in reading.outputs]
    program = Program(
        inputs=reading.inputs,
        outputs=reading.outputs,
        steps=reading.steps,
        constants={name: tensor for name, tensor in tensors.items() if name not in weights},
        arguments={entry.name: ["tensor", entry.name] for entry in reading.inputs},
        result=results[0] if len(results) == 1 else ["tuple", results],
        opset=reading.opset,
        dtypes={n: str(reading.dtype_of(n)).removeprefix("torch.") for n in reading.outputs},
    )
    if problems := [*reading.problems, *program.problems(weights), *secrecy.problems(weights)]:
        raise refusal(problems)
    if names is None:
        _pin_baked_batch(program)
    taken = {*weights, *(entry.name for entry in program.inputs)}
    for step in program.steps:  # steps and weights are children of one module
        step.name = unused_name(step.name, taken)
    trainable = {name for name, tensor in weights.items() if secrecy.is_trainable(name, tensor)}
    training = _exported_mode(program)
    return ConvertedModel(program, weights, trainable).train(training)

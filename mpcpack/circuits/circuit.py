"""Compiles a function of integers, and guards what goes into the circuit."""

import inspect
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from mpcpack.circuits.dual import DualArray
from mpcpack.circuits.fhe import FheBackend
from mpcpack.circuits.graph import Evaluator, Graph, Instruction, Shape
from mpcpack.circuits.lowering import lower
from mpcpack.circuits.mpc import MpcBackend
from mpcpack.circuits.nodes import Node
from mpcpack.circuits.tracing import Tracer, as_integers
from mpcpack.errors import MpcpackError

Backend = MpcBackend | FheBackend

_BACKENDS: dict[str, type[Backend]] = {"mpc": MpcBackend, "fhe": FheBackend}
_SAMPLES_TO_VERIFY = 8


class Circuit(AbstractContextManager["Circuit"]):
    """What `compile_circuit` returns. Printing it shows each step's bit width and range.

    Arguments may have extra leading axes, which make a batch. The processes behind
    `encrypt_run_decrypt` start on first use and stay until `close`, the end of a `with` block or
    the circuit's own end.
    """

    def __init__(self, graph: Graph, returns_tuple: bool, backend: Backend, clip: bool) -> None:
        self._graph = graph
        self._returns_tuple = returns_tuple
        self._backend = backend
        self._clip = clip
        self._one_at_a_time = threading.Lock()

    def __str__(self) -> str:
        return str(self._graph)

    __repr__ = __str__

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._one_at_a_time:
            self._backend.close()

    def simulate(self, *args: Any, clip: bool | None = None) -> Any:
        """Runs the compiled steps and tables in this process, without encryption."""
        inputs, batch_shape = self._admit(args, clip)
        return self._present(self._run_in_clear(inputs), batch_shape)

    def encrypt_run_decrypt(self, *args: Any, clip: bool | None = None) -> Any:
        """Encrypts the arguments, runs the circuit on the back end and decrypts its result."""
        inputs, batch_shape = self._admit(args, clip)
        # Under encryption nothing notices a value that leaves its range, so look beforehand.
        expected = self._run_in_clear(inputs)
        with self._one_at_a_time:
            outputs = self._backend.run(inputs)
        if not all(map(np.array_equal, outputs, expected)):
            raise MpcpackError(
                "The decrypted result differs from the simulated one. Under 'fhe' noise can do "
                "that, very rarely: run it again. If it repeats, the back end has a fault."
            )
        return self._present(outputs, batch_shape)

    def _admit(self, args: Sequence[Any], clip: bool | None) -> tuple[list[np.ndarray], Shape]:
        steps = self._graph.inputs
        if len(args) != len(steps):
            names = ", ".join(step.label for step in steps)
            raise TypeError(f"The circuit takes ({names}) but was given {len(args)} argument(s).")
        clip = self._clip if clip is None else clip
        arrays = [_admit_one(value, step, clip) for value, step in zip(args, steps, strict=True)]
        pairs = list(zip(arrays, steps, strict=True))
        batches = [array.shape[: array.ndim - len(step.shape)] for array, step in pairs]
        try:
            batch = np.broadcast_shapes(*batches)
        except ValueError:
            raise ValueError(f"The arguments' batch shapes {batches} do not agree.") from None
        if math.prod(batch) == 0:
            raise ValueError("The batch is empty; give the circuit at least one input.")
        spread = [(np.broadcast_to(array, batch + step.shape), step) for array, step in pairs]
        return [array.reshape(-1, *step.shape).copy() for array, step in spread], batch

    def _run_in_clear(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = Evaluator().run(self._graph, inputs)
        for number, step in enumerate(self._graph.steps):
            where = f"%{number} ({step.label} at {step.site})"
            if (stray := step.stray(values[number])) is not None:
                raise ValueError(
                    f"This input takes {where} to {stray}, outside its calibrated range "
                    f"[{step.low}, {step.high}]. Compile with inputs like it in the inputset."
                )
            if step.op == "lookup":
                operand, table = values[step.operands[0]], step.data
                if (missing := ~table.defined[table.row_of, operand - table.first]).any():
                    raise ValueError(
                        f"This input makes {where} look up {operand[missing][0]}, whose result is "
                        f"undefined or outside the calibrated range [{step.low}, {step.high}]. "
                        "If it is defined, compile with inputs like this one in the inputset."
                    )
        return self._graph.results(values)

    def _present(self, outputs: Sequence[np.ndarray], batch_shape: Shape) -> Any:
        arrays = [output.reshape(batch_shape + output.shape[1:]) for output in outputs]
        results = tuple(array if array.ndim else int(array) for array in arrays)
        return results if self._returns_tuple else results[0]


def _admit_one(value: Any, step: Instruction, clip: bool) -> np.ndarray:
    array = np.asarray(as_integers(value, f"The argument {step.label}"))
    if step.shape and array.shape[-len(step.shape) :] != step.shape:
        raise ValueError(
            f"The argument {step.label} has shape {array.shape}, but the circuit was compiled "
            f"for {step.shape}, or a batch of such arrays."
        )
    if clip:
        return np.asarray(array.clip(step.low, step.high))
    if (stray := step.stray(array)) is not None:
        raise ValueError(
            f"The argument {step.label} holds {stray}, outside the calibrated range "
            f"[{step.low}, {step.high}]. Pass clip=True, or compile with a wider inputset."
        )
    return array


def compile_circuit(
    fn: Callable[..., Any],
    inputset: Iterable[Any],
    backend: str = "mpc",
    *,
    clip: bool = False,
    **options: Any,
) -> Circuit:
    """Traces `fn`, a function from integers to integers, into a circuit for "mpc" or "fhe".

    Each member of `inputset` is one argument, or a tuple of them. Their least and greatest values
    are the calibrated range: an input outside it is refused, or clipped if `clip` is set.

    "mpc" takes the options of `Parties`, or `parties=` to run on existing ones. "fhe" takes
    `timeout` and `max_table_bits`.
    """
    if (runner := _BACKENDS.get(backend)) is None:
        raise ValueError(f"There is no back end {backend!r}. Choose 'mpc' or 'fhe'.")
    samples = _stack(inputset)
    inputs = [
        Node("input", (), values, label=name, site="")
        for name, values in zip(_argument_names(fn, len(samples)), samples, strict=True)
    ]
    result = fn(*map(Tracer, inputs))
    outputs = [_output_node(value) for value in _results(result)]
    graph = lower(inputs, outputs, runner.table_bits, runner.value_bits)
    _verify(fn, samples, outputs)
    return Circuit(graph, isinstance(result, tuple | list), runner(graph, **options), clip)


def _stack(inputset: Iterable[Any]) -> list[np.ndarray]:
    """For each argument, its samples along a new first axis."""
    if not isinstance(inputset, Iterable):
        raise TypeError(
            f"The inputset must be a sequence of integer inputs, not {type(inputset).__name__}. "
            "Make them with Quantizer.quantize(values, key)."
        )
    members = [member if isinstance(member, tuple) else (member,) for member in inputset]
    rows = [[as_integers(value, "The inputset") for value in member] for member in members]
    if not rows or not rows[0] or any(value.size == 0 for value in rows[0]):
        raise ValueError("The inputset is empty. Give inputs that span the range to calibrate.")
    shapes = [[value.shape for value in row] for row in rows]
    for number, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"Member {number} of the inputset has arguments of shapes {shape}, but the first "
                f"has {shapes[0]}. A circuit is compiled for one set of shapes."
            )
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    numbered = [f"x{number}" for number in range(count)]
    try:
        bound = inspect.signature(fn).bind(*numbered).arguments
    except ValueError:  # a ufunc or another built-in without a signature
        return numbered
    except TypeError as error:
        raise TypeError(
            f"The inputset gives {count} argument(s), which the function cannot take: {error}. "
            "Each member is one array, or a tuple with one for each argument."
        ) from None
    names = {value: name for name, value in bound.items() if isinstance(value, str)}
    return [names.get(name, name) for name in numbered]


def _results(result: Any) -> list[Any]:
    """What a function returned, with each DualArray reduced to the array that counts."""
    values = result if isinstance(result, tuple | list) else [result]
    return [
        (value.float_array if value.int_array is None else value.int_array)
        if isinstance(value, DualArray)
        else value
        for value in values or [None]
    ]


def _output_node(value: Any) -> Node:
    if not isinstance(value, Tracer):
        raise TypeError(
            f"The function returned {type(value).__name__}, which does not depend on its "
            "arguments. Return integers, a DualArray, or a tuple of them, computed from those."
        )
    if value.dtype.kind not in "biu":
        raise TypeError(
            "The function returned floats, and a circuit returns integers. End it with "
            "quantize(key) or np.rint(x).astype(np.int64)."
        )
    return value.node


def _verify(fn: Callable[..., Any], samples: list[np.ndarray], outputs: list[Node]) -> None:
    """Catches a function that does one thing to real arrays and another while it is traced."""
    for number in range(min(len(samples[0]), _SAMPLES_TO_VERIFY)):
        direct = _results(fn(*(values[number].copy() for values in samples)))
        traced = [node.samples[number] for node in outputs]
        if len(direct) != len(traced) or not all(map(np.array_equal, direct, traced)):
            raise ValueError(
                f"On member {number} of the inputset the function gives {direct} but its circuit "
                f"gives {traced}. The function must not draw random numbers, keep state or "
                "change an array in place."
            )

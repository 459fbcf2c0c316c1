"""The "fhe" back end: concrete-python, kept in a process of its own.

Once concrete has run, its exit handler turns any exit status into 0, and it hangs after a fork.
So this process never imports it, and every result arrives as a message.
"""

import os
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import distributions
from multiprocessing.connection import Pipe
from typing import Any

import numpy as np

from mpcpack.circuits.graph import Graph, Instruction, bit_width, sum_and_difference_bits
from mpcpack.errors import MpcpackError

_CHILD = "mpcpack.circuits.fhe_child"


class FheBackend:
    # Keys for 6-bit tables take seconds to make, and each further bit multiplies that.
    table_bits = value_bits = 6

    def __init__(
        self, graph: Graph, /, *, timeout: float = 600, max_table_bits: int = 8, **others: Any
    ) -> None:
        if others:
            raise TypeError(
                f"The 'fhe' back end takes timeout and max_table_bits, not {', '.join(others)}."
            )
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        if not list(distributions(name="concrete-python")):
            raise ImportError(
                "The 'fhe' back end needs concrete-python. Install mpcpack with its 'fhe' extra, "
                "in an environment that can have NumPy 1: pip install '.[fhe]'."
            )
        for step in graph.steps:
            bits = _table_bits(step, [graph.steps[number] for number in step.operands])
            if bits > max_table_bits:
                raise ValueError(
                    f"{step.label} at {step.site} needs a table of {bits} bits under 'fhe', and "
                    f"max_table_bits is {max_table_bits}. Keys for wider tables take many "
                    "minutes and gigabytes. Use fewer bits, or raise max_table_bits."
                )
        self._graph, self._timeout = graph, timeout
        self._child: _Child | None = None

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            if self._child is None:
                self._child = _Child(self._timeout)
                self._child.ask(self._graph, "compiling the circuit and making its keys")
            results = [
                self._child.ask([value[None] for value in sample], "running the circuit")
                for sample in zip(*inputs, strict=True)
            ]
        except BaseException:
            self.close()
            raise
        return [np.concatenate(output) for output in zip(*results, strict=True)]

    def close(self) -> None:
        if self._child is not None:
            self._child.stop()
            self._child = None


def _table_bits(step: Instruction, operands: list[Instruction]) -> int:
    """The width of the table behind a step; concrete multiplies and compares with tables too."""
    if step.op == "lookup":
        return operands[0].bits
    if step.op == "max":
        spread = operands[0].high - operands[0].low
        return bit_width(-spread, spread)
    if step.op in ("mul", "matmul") and all(operand.op != "constant" for operand in operands):
        return sum_and_difference_bits(*((operand.low, operand.high) for operand in operands))
    return 0


class _Child:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        cleanup = ExitStack()
        self.stop = weakref.finalize(self, _clean_up, cleanup, os.getpid())
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mpcpack-fhe-"))
        self._log = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._connection, their_end = Pipe()
        cleanup.enter_context(self._connection)
        # The child dies when its standard input closes, however this process ends.
        with their_end:
            self._process = subprocess.Popen(
                [sys.executable, "-m", _CHILD, str(their_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[their_end.fileno()],
                cwd=folder,
                env={
                    **os.environ,
                    "TMPDIR": folder,
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                },
                start_new_session=True,
            )
        cleanup.enter_context(self._process)
        cleanup.callback(self._process.kill)

    def ask(self, request: Any, activity: str) -> Any:
        try:
            self._connection.send(request)
            if not self._connection.poll(self._timeout):
                raise MpcpackError(
                    f"concrete was still {activity} after {self._timeout:g} s. "
                    "Use fewer bits, or pass a longer timeout."
                )
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise MpcpackError(f"concrete failed while {activity}. {self._why()}") from None

    def _why(self) -> str:
        if self._process.wait() == -signal.SIGKILL:
            return "It was killed, perhaps for lack of memory; fewer bits make smaller keys."
        self._log.seek(0)
        output = self._log.read()[-2000:].decode(errors="replace")
        return f"Its status was {self._process.returncode}.\n{output}".rstrip()


def _clean_up(cleanup: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a fork of the owner must leave the child alone
        cleanup.close()

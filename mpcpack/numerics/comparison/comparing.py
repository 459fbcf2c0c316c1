"""Runs a program in floats, simulated and on real parties, and says where they part."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from mpcpack.errors import MpcpackError
from mpcpack.numerics.comparison import report
from mpcpack.numerics.comparison.agreement import Gap, Tolerance, default_tolerance
from mpcpack.numerics.comparison.captures import map_leaves, named_leaves
from mpcpack.numerics.comparison.floats import FloatTensor, TorchFirst
from mpcpack.numerics.comparison.magnification import find_magnification
from mpcpack.numerics.comparison.program import Outcome, Program, prepare
from mpcpack.numerics.comparison.recommendation import Calibration, Recommendation
from mpcpack.numerics.ranges.monitor import monitoring
from mpcpack.numerics.ranges.range_log import Range, RangeLog
from mpcpack.numerics.settings import ENGINE, Settings, active_settings, using_settings
from mpcpack.numerics.simulator import NeedsParties, simulating
from mpcpack.runtime.options import parse_options
from mpcpack.runtime.parties import Parties, launch
from mpcpack.runtime.ranges.findings import PRECISION, Finding
from mpcpack.runtime.ranges.watcher import InSimulation, Watcher

__tracebackhide__ = True
_UNSIMULATED = "The function needs other parties, so it was not simulated and has no ranges."
_NO_SECRETS = (
    "Nothing was encrypted, so this comparison says nothing about CrypTen. Pass the data as "
    "tensors or NumPy arrays: Python numbers, and tensors inside other objects, stay as they are."
)


class Gradient(NamedTuple):
    plain: torch.Tensor
    simulated: torch.Tensor | None
    encrypted: torch.Tensor


class Comparison:
    """The result of `compare`; printing it gives the tables and the findings.

    Attributes:
        plain, simulated, encrypted: what the function returned each way, decrypted. `simulated`
            is None for a function with a `reference` that cannot do without parties.
        gradients: with `gradients=True`, the same three for each input and parameter, by name.
        max_error: the largest absolute difference between the encrypted and the plain run.
        findings: the operations at fault, first one first; empty if all stayed in range.
        ranges: every operation's observed range and headroom, in the order in which they ran.
        truncation_probability: the chance that a real run is ruined by a failed truncation.
    """

    _is_simulated = True  # as in one that an earlier release packed

    def __init__(
        self,
        calibration: Calibration,
        simulated: Outcome | None,
        encrypted: Outcome,
        range_log: RangeLog,
    ) -> None:
        plain = calibration.plain
        self._calibration = calibration
        self._is_native = calibration.settings[ENGINE] == "native"
        self._is_simulated = simulated is not None
        self._has_secrets = bool(range_log.ranges) or simulated is None
        self._outcomes = plain, simulated or Outcome(None, {}), encrypted
        self.plain, self.simulated, self.encrypted = (each.output for each in self._outcomes)
        self.gradients = {
            name: Gradient(value, self._outcomes[1].gradients.get(name), encrypted.gradients[name])
            for name, value in plain.gradients.items()
        }
        self.max_error: float = self._real.error
        self.ranges: list[Range] = [each for each in range_log.ranges.values() if each.calls]
        self.truncation_probability: float = range_log.truncation_probability
        self.findings: list[Finding] = (
            range_log.findings or self._blamed(range_log) or self._magnified()
        )

    @property
    def _predicted(self) -> Gap:
        return Gap(self._outcomes[0], self._outcomes[1])

    @property
    def _real(self) -> Gap:
        return Gap(self._outcomes[0], self._outcomes[2])

    def _blamed(self, range_log: RangeLog) -> list[Finding]:
        """Rounding away part of a tensor is routine, and a fault only if the result shows it."""
        results, suspects = self._predicted.deviations, list(range_log.suspects.values())
        if any(each.is_far_off for each in results):
            return suspects[:1]
        if any(each.has_vanished_values for each in results):
            return [each for each in suspects if each.operation == "encrypt"][:1]
        return []

    def _magnified(self) -> list[Finding]:
        tolerance = self._tolerance()
        if any(gap.in_form or gap.excess(tolerance) <= 1 for gap in (self._predicted, self._real)):
            return []
        return find_magnification(self._calibration, tolerance)

    def _tolerance(self, atol: float | None = None, rtol: float | None = None) -> Tolerance:
        if atol is None and rtol is None:
            bits = self._calibration.settings[PRECISION]
            bits = min(bits, 16) if self._is_native else bits
            return default_tolerance(bits, self._calibration.approximations)
        return Tolerance(atol or 0.0, rtol or 0.0)

    def recommend(self, atol: float | None = None, rtol: float | None = None) -> Recommendation:
        """Searches in simulation for settings that keep these inputs within a tolerance.

        If only one of `atol` and `rtol` is given, the other is zero.
        """
        return self._calibration.recommend(self._tolerance(atol, rtol))

    def __str__(self) -> str:
        sections = [report.results_table(self._predicted, real := self._real)]
        if real.in_form:
            sections.append(f"The results differ in form: {real.in_form}.")
        sections.append(report.ranges_table(self.ranges))
        sections += map(str, self.findings)
        if not self._has_secrets:
            sections.append(_NO_SECRETS)
        elif not self._is_simulated:
            sections.append(_UNSIMULATED)
        elif not self.findings:
            risk = (
                f" A truncation fails with probability {self.truncation_probability:.1g} per run."
            )
            sections.append("No findings." + ("" if self._is_native else risk))
            if any(each.is_far_off for each in real.deviations):
                sections.append(
                    "The results are far apart all the same. Look for secret randomness, for data "
                    "that differs by rank, or for a method that differs from torch's."
                )
        return "\n\n".join(filter(None, sections))

    def __repr__(self) -> str:
        return f"<Comparison max_error={self.max_error:.3g} findings={len(self.findings)}>"


def _run_encrypted(program: Program, settings: Settings) -> Outcome:
    # Whether there is a dealer was settled when the parties started.
    provider = {"mpc.provider": active_settings()["mpc.provider"]}
    # The simulation has found what overflows, and the table shows what comes of it.
    with using_settings(settings | provider), Watcher().watching():
        return program.run()


def _most_complete(outcomes: list[Outcome]) -> Outcome:
    """A value revealed to one party is None on the others."""
    columns = zip(*(named_leaves(each.output, "") for each in outcomes), strict=False)
    values = (next((v for _, v in column if v is not None), None) for column in columns)
    output = map_leaves(lambda own: next(values, own), outcomes[0].output)
    return Outcome(output, outcomes[0].gradients)


def _run_plain(
    program: Program, simulated: Outcome, settings: Settings, world_size: int
) -> Outcome:
    """A function with a branch of its own for plaintext may mean torch's `argmax`, or `max`."""
    try:
        plain = program.run_plain(settings, world_size, FloatTensor)
        if Gap(plain, simulated).in_form:
            return program.run_plain(settings, world_size, TorchFirst)
        return plain
    except Exception as failure:
        raise MpcpackError(
            f"The function runs on CrypTen's tensors, but fails on floats: {failure!r}. Give it a "
            "branch for plaintext, under `if not crypten.is_encrypted_tensor(x)`, or pass "
            "reference=, which runs on torch's own tensors."
        ) from failure


def compare_quietly(
    fn: Any,
    inputs: tuple[Any, ...],
    *,
    world_size: int | None = None,
    gradients: bool = False,
    reference: Any = None,
    parties: Parties | None = None,
    config: Any = None,
    **options: Any,
) -> Comparison:
    if parties is None:
        world_size = 2 if world_size is None else world_size
        engine = parse_options(world_size, {**options, "config": config}).engine
        settings = active_settings(config, engine)
        run: Any = partial(launch, world_size=world_size, config=config, **options)
    else:
        if options or world_size not in (None, parties.world_size):
            given = ", ".join(options) or "world_size"
            raise TypeError(f"With parties=, give {given} to Parties() instead.")
        world_size, run = parties.world_size, parties.run
        settings = run(active_settings, config)[0]

    if not (reference is None or callable(reference)):
        raise TypeError(f"reference must be a function of the inputs, not {reference!r:.60}.")
    program, simulated = prepare(fn, inputs, gradients), None
    tolerated = () if reference is None else (NeedsParties,)
    with suppress(*tolerated), simulating(settings, world_size), monitoring() as monitor:
        simulated = program.run()
    range_log = RangeLog() if simulated is None else monitor.log
    if simulated is None or reference is not None or isinstance(fn, torch.nn.Module):
        plain = program.run_reference(fn if reference is None else reference)
    else:
        plain = _run_plain(program, simulated, settings, world_size)
    outcomes = run(_run_encrypted, program, settings)
    used = frozenset(range_log.approximations)
    calibration = Calibration(program, plain, settings, world_size, used)
    return Comparison(calibration, simulated, _most_complete(outcomes), range_log)


def compare(fn: Any, *inputs: Any, world_size: int | None = None, **options: Any) -> Comparison:
    """Runs a function or model in torch's floats, simulated and on real parties; prints a table.

    Tensors among `inputs` are plain, and are encrypted for the runs that need it.

    Args:
        world_size: the number of parties, 2 by default.
        options: those of `launch`, such as `config`. Also `gradients=True` to compare gradients,
            `parties=` to use warm parties, with their own settings, instead of fresh ones, and
            `reference=` for the plain function, where `fn` works on shares.
    """
    comparison = compare_quietly(fn, inputs, world_size=world_size, **options)
    print(comparison)
    return comparison


def diagnose(comparison: Comparison, atol: float | None, rtol: float | None) -> str | None:
    """Why the encrypted run does not match the plain one, or None if it does."""
    if not comparison._has_secrets:
        return _NO_SECRETS
    real, tolerance = comparison._real, comparison._tolerance(atol, rtol)
    kinds = {each.kind for each in comparison.findings}
    if real.excess(tolerance) <= 1:
        if "truncation" in kinds:
            return f"The encrypted run matches plaintext only by luck.\n\n{comparison}"
        return None
    wrong = [each for each in real.deviations if each.excess(tolerance).max() > 1]
    problem = report.mismatch_line(wrong[0], tolerance) if wrong else real.in_form
    text = f"The encrypted run does not match plaintext: {problem}.\n\n{comparison}"
    if real.in_form or kinds - {"magnification"} or not comparison._is_simulated:
        return text
    if comparison._predicted.excess(tolerance) <= 1:
        text += "\nThe simulation does match, so the cause is chance or the real parties."
    return f"{text}\n{comparison.recommend(tolerance.atol, tolerance.rtol)}"


def simulate(
    fn: Any,
    *inputs: Any,
    world_size: int = 2,
    config: Any = None,
    seed: int = 0,
    engine: str | None = None,
    check_overflow: bool = True,
) -> Any:
    """Runs a function or model in fixed point, with the engine's functions and no parties.

    Tensors among `inputs` reach `fn` as secrets, and its result comes back decrypted. `seed`
    decides the rounding. `config` and `engine` override the active settings. A result that does
    not fit raises RangeError, unless `check_overflow` is False.
    """
    parse_options(world_size, {"seed": seed, "engine": engine, "check_overflow": check_overflow})
    program, watcher = prepare(fn, inputs), InSimulation() if check_overflow else Watcher()
    with simulating(active_settings(config, engine), world_size, seed or 0), watcher.watching():
        return program.run().output

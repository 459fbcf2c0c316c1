"""Keeps or replaces each tensor, and records which."""

from dataclasses import dataclass

import numpy as np

from mpcpack._text import printable
from mpcpack.weights.declassifying.operators import Role
from mpcpack.weights.declassifying.randomising import Randomiser
from mpcpack.weights.declassifying.uses import Use
from mpcpack.weights.declassifying.verdicts import reason_to_keep


@dataclass(frozen=True)
class Kept:
    name: str
    dtype: str
    shape: tuple[int, ...]
    reason: str

    def __str__(self) -> str:
        return printable(f"{self.name}  {self.dtype}{list(self.shape)}  {self.reason}")


@dataclass(frozen=True)
class DeclassifyReport:
    randomised: tuple[str, ...]
    kept: tuple[Kept, ...]

    def __str__(self) -> str:
        # The largest come last, where a terminal leaves them in view.
        kept = sorted(self.kept, key=lambda each: (np.prod(each.shape), each.reason))
        return "\n".join(
            [
                *(["Kept as they were:"] if kept else []),
                *(f"  {each}" for each in kept),
                f"Tensors randomised: {len(self.randomised):,}. Kept: {len(kept):,}. "
                "The graph, with its names and shapes, is unchanged.",
            ]
        )


class Scrubber:
    def __init__(self, seed: int | None) -> None:
        self._randomiser = Randomiser(seed)
        self._randomised: list[str] = []
        self._kept: list[Kept] = []

    def keep(self, name: str, values: np.ndarray, reason: str) -> None:
        dtype = "string" if values.dtype.kind in "OSU" else values.dtype.name
        self._kept.append(Kept(name, dtype, values.shape, reason))

    def text(self, name: str, text: bytes) -> bytes:
        """An unknown operator's attribute. One that is not text may be a whole compiled model."""
        if b"\0" not in text and text.decode(errors="ignore").encode() == text:
            self.keep(name, np.empty((), object), "text")
            return text
        self._randomised.append(name)
        return bytes(len(text))

    def scrub(
        self, name: str, values: np.ndarray, uses: list[Use], *, sparse: bool = False
    ) -> np.ndarray | None:
        """The tensor's stand-in, or None if it stays."""
        judged = np.append(values, np.zeros(1, values.dtype)) if sparse and values.size else values
        if reason := reason_to_keep(judged, uses):
            self.keep(name, values, reason)
            return None
        self._randomised.append(name)
        roles = {use.role for use in uses}
        if Role.CODE in roles:
            return self._randomiser.codes(values)
        first = values.ravel()[:1]
        if Role.ZERO_POINT in roles and (values == first).all():
            # onnxruntime's quantized convolution insists on one zero point for all channels.
            return np.full(values.shape, self._randomiser.stand_in(first)[0], values.dtype)
        return self._randomiser.stand_in(values, positive=Role.VARIANCE in roles)

    def report(self) -> DeclassifyReport:
        return DeclassifyReport(tuple(self._randomised), tuple(self._kept))

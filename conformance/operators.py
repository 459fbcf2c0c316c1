"""Calls torch's own samples of its operators on secrets, and compares the results with torch's.

Each sample runs with its floats secret; with its indices and masks secret too; with only its last
float secret; and as a method, also in place. Gradients are compared wherever torch has them.

An operator is *right* if the first way works for every sample, and no way gives a wrong number. The
exit code is 1 if any is wrong or crashes, or if one in docs/torch-operators.md is no longer right.
"""

import argparse
import json
import re
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

import crypten
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import mpcpack

PAGE = Path(__file__).resolve().parents[1] / "docs" / "torch-operators.md"
RELATIVE, ABSOLUTE = 0.01, 0.002
LARGEST = 2.0**30  # a result beyond this, like an infinite one, is outside the stated range
SLICE = 12  # --slice takes one operator in this many
ONLY_METHODS = ("cdouble", "cfloat", "item")  # sampled as Tensor.item(x), which takes no secret
# CrypTen has methods of these names, with conventions of its own.
CRYPTENS_METHODS = ("argmax", "argmin", "max", "min", "sign", "where")
VERDICTS = ("wrong", "crashed", "refused", "right", "not comparable")


class Wrong(Exception):
    pass


@cache
def operators() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}


class Chance(TorchDispatchMode):
    """Notices a result that is random or uninitialized, and so has nothing to be compared with."""

    seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        return op(*args, **kwargs or {})


def is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def on_grid(value: Any) -> Any:
    """What sharing would make of the value, so that both runs break ties alike."""
    if not is_float(value) or value.layout != torch.strided:
        return value.detach() if torch.is_tensor(value) else value
    return (value.detach().double() * 2**16).round().div(2**16).to(value.dtype)


def largest(values: torch.Tensor) -> float:
    return max(values.abs()[values.abs() < LARGEST].tolist(), default=0.0)


def check(got: Any, expected: Any, what: str, scale: float | None = None) -> int:
    """The number of elements that were compared."""
    if not torch.is_tensor(expected):
        if got != expected:
            raise Wrong(f"{what} is {got}, not {expected}")
        return 1
    if not isinstance(got, crypten.CrypTensor | torch.Tensor) or got.shape != expected.shape:
        raise Wrong(f"{what} has the shape {getattr(got, 'shape', got)}, not {expected.shape}")
    got = got.get_plain_text() if isinstance(got, crypten.CrypTensor) else got
    held = expected.detach().double().abs() < LARGEST
    got, expected = got.double()[held], expected.detach().double()[held]
    sizes = expected.abs() if scale is None else torch.tensor(scale)
    excess = (got - expected).abs() - (RELATIVE * sizes).clamp(min=ABSOLUTE)
    if not (excess <= 0).all():
        worst = excess.argmax()
        raise Wrong(f"{what} has {got[worst]:.6g} for {expected[worst]:.6g}")
    return len(expected)


def run_sample(
    call: Callable[..., Any], values: list[Any], hidden: list[int], learning: set[int]
) -> int:
    plain = [value.clone() if torch.is_tensor(value) else value for value in values]
    mixed = [value.clone() if torch.is_tensor(value) else value for value in values]
    for place in hidden:
        mixed[place] = crypten.cryptensor(mixed[place], requires_grad=place in learning)
        plain[place].requires_grad_(place in learning)
    expected, got = tree_leaves(call(plain)), tree_leaves(call(mixed))
    if len(got) != len(expected):
        raise Wrong(f"there are {len(got)} results, not {len(expected)}")
    compared = sum(check(*pair, "a result") for pair in zip(got, expected, strict=True))
    pairs = [
        (ours, theirs)
        for ours, theirs in zip(got, expected, strict=True)
        if is_float(theirs) and theirs.requires_grad and theirs.numel()
    ]
    if not pairs or not all((theirs.abs() < LARGEST).all() for _, theirs in pairs):
        return compared
    generator = torch.Generator().manual_seed(0)
    weights = [on_grid(torch.rand(theirs.shape, generator=generator) + 0.5) for _, theirs in pairs]
    try:
        sum((theirs * w).sum() for (_, theirs), w in zip(pairs, weights, strict=True)).backward()
    except RuntimeError:  # torch has no gradient here
        return compared
    loss = sum((ours * w).sum() for (ours, _), w in zip(pairs, weights, strict=True))
    if loss.requires_grad:
        loss.backward()
    for place in hidden:
        if (grad := plain[place].grad) is not None:
            ours = torch.zeros(grad.shape) if mixed[place].grad is None else mixed[place].grad
            check(ours, grad.to_dense(), "a gradient", largest(grad.to_dense()))
    return compared


def judge_sample(op: Any, sample: Any) -> tuple[str, str]:
    values, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    learning = {
        place for place, value in enumerate(values) if is_float(value) and value.requires_grad
    }
    values = [on_grid(value) for value in values]

    def call(values: list[Any], method: str = "") -> Any:
        first, args, kwargs = tree_unflatten(values, structure)
        if method or op.name.startswith("__") or op.name in ONLY_METHODS:
            first = first.clone() if method.endswith("_") else first  # a leaf cannot be written to
            return getattr(first, method or op.name)(*args, **kwargs)
        return op(first, *args, **kwargs)

    def works_in_torch(method: str) -> bool:
        try:
            call([value.clone() if torch.is_tensor(value) else value for value in values], method)
        except (AssertionError, AttributeError, RuntimeError, TypeError):
            return False
        return True

    def can_be_shared(value: Any) -> bool:
        return value.layout == torch.strided and bool((value.double().abs() < LARGEST).all())

    tensors = [place for place, value in enumerate(values) if torch.is_tensor(value)]
    tensors = [place for place in tensors if not values[place].is_complex()]
    floats = [place for place in tensors if is_float(values[place])]
    with Chance() as chance:
        if not works_in_torch(""):  # it needs a GPU, or memory beyond its operand
            return "not comparable", ""
    if chance.seen or "empty" in op.name or not tensors:
        return "not comparable", ""
    if not all(can_be_shared(values[place]) for place in floats):
        return "not comparable", ""
    everything = [place for place in tensors if can_be_shared(values[place])]
    choices = dict.fromkeys(
        map(tuple, [floats or everything, everything, floats[-1:] or everything])
    )
    ways = [(hidden, "") for hidden in choices]
    is_alike = op.name[0] != "_" and op.name not in CRYPTENS_METHODS
    if torch.is_tensor(sample.input) and is_alike and crypten.cfg.mpc.engine == "native":
        methods = [op.name] * bool(op.method_variant)
        methods += [op.name + "_"] * bool(op.inplace_variant and not sample.broadcasts_input)
        ways += [(ways[0][0], name) for name in methods if works_in_torch(name)]
    compared = 0
    for number, (hidden, method) in enumerate(ways):
        where = (
            f" ({method or 'function'}, with operands {hidden} of {sample.summary()[11:]} secret)"
        )
        try:
            compared += run_sample(partial(call, method=method), values, list(hidden), learning)
        except Wrong as wrong:
            return "wrong", f"{wrong}{where}"
        except (mpcpack.MpcpackError, ZeroDivisionError) as error:
            if not isinstance(error, NotImplementedError | ZeroDivisionError):
                raise
            if number == 0:
                return "refused", str(error)
        except Exception as error:
            return "crashed", f"{type(error).__name__}: {error}{where}"
    return "right" if compared else "not comparable", ""


def judge(name: str, most_samples: int) -> tuple[str, str, int]:
    """Runs on every party: the worst verdict among the operator's samples, why, and their count."""
    op = operators()[name]
    with warnings.catch_warnings(action="ignore"):
        samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
        if len(samples) > most_samples:
            order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
            samples = [samples[place] for place in order[:most_samples]]
        verdicts = [judge_sample(op, sample) for sample in samples] or [("not comparable", "")]
    return *min(verdicts, key=lambda verdict: VERDICTS.index(verdict[0])), len(samples)


def names() -> list[str]:
    return sorted(operators())


def listed() -> set[str]:
    return set(re.findall(r"`(\S+)`", PAGE.read_text().partition("## The list")[2]))


def write_page(summary: str, right: list[str]) -> None:
    groups: dict[str, list[str]] = {}
    for name in right:
        prefix = re.match(r"(nn\.functional|linalg|special|masked)\.", name)
        groups.setdefault(prefix[1] if prefix else "torch", []).append(f"`{name}`")
    sections = [
        f"### {group}\n\n" + textwrap.fill(", ".join(members), 100, break_long_words=False)
        for group, members in groups.items()
    ]
    head = PAGE.read_text().partition("## The list")[0]
    PAGE.write_text(head + "\n\n".join(["## The list", summary + ".", *sections]) + "\n")


def remembered(file: Path | None, name: str, find: Callable[[], Any]) -> Any:
    if file is None:
        return find()
    with file.open("a+") as lines:
        lines.seek(0)
        if (outcome := dict(map(json.loads, lines)).get(name)) is None:
            print(json.dumps([name, outcome := find()]), file=lines)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="run only operators whose name matches, such as 'linalg.*'")
    add("--slice", action="store_true", help=f"run one operator in {SLICE}")
    add("--samples", type=int, default=12, help="at most, for each operator (default: 12)")
    add("--engine", default="native")
    add("--provider", help="default: that of a launch")
    add("--simulate", action="store_true", help="use no parties, which is quicker")
    add("--verbose", action="store_true", help="say why each operator was refused")
    add("--results", type=Path, help="add each verdict to this file, and skip those that it has")
    add("--write", action="store_true", help=f"put the list in {PAGE.name}")
    options = parser.parse_args()
    if options.write and (options.patterns or options.slice or options.simulate):
        parser.error("--write needs the whole run, on real parties")

    # Torch's samples hold values for which it gives NaN, and those elements are left out.
    common = {"engine": options.engine, "check_overflow": False}
    provider = {"provider": options.provider} if options.provider else {}
    with mpcpack.Parties(2, transport="shm", seed=0, **provider, **common) as parties:

        def run(function: Callable[..., Any], *args: Any) -> Any:
            if options.simulate:
                return mpcpack.simulate(lambda: function(*args), **common)
            return parties.run(function, *args)[0]

        chosen = run(names)[:: SLICE if options.slice else 1]
        chosen = [n for n in chosen if any(fnmatchcase(n, p) for p in options.patterns or ["*"])]
        verdicts, samples = {}, 0
        for name in chosen:
            outcome = remembered(options.results, name, partial(run, judge, name, options.samples))
            verdicts[name], reason, count = outcome
            samples += count
            if verdicts[name] in ("wrong", "crashed") or (options.verbose and reason):
                print(f"{name}: {verdicts[name]}: {reason}", flush=True)

    counts = Counter(verdicts.values())
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS[::-1])
    version = torch.__version__.partition("+")[0]
    print(summary := f"{len(chosen)} operators of torch {version}, {samples:,} samples: {summary}")
    right = [name for name in chosen if verdicts[name] == "right"]
    if options.write:
        write_page(summary, right)
    if lost := sorted(listed().intersection(chosen).difference(right)):
        print(f"listed in {PAGE.name}, but not right: {', '.join(lost)}")
    return int(bool(lost or counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())

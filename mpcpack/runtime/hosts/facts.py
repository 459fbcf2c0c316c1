"""What the hosts of a job must agree on before anything is shared."""

from collections.abc import Mapping
from importlib.metadata import version

from mpcpack.compat.settings import flatten
from mpcpack.errors import PartyError
from mpcpack.runtime.options import Options


def agreed_facts(options: Options) -> dict[str, object]:
    settings = dict(flatten(options.crypten_config()))
    return {
        "mpcpack version": version("mpcpack"),
        "crypten version": version("crypten"),
        "torch version": version("torch").partition("+")[0],
        "world size": options.world_size,
        "provider": settings.pop("mpc.provider"),
        "engine": settings.pop("mpc.engine"),
        "checks": options.checks,
        **{f"config {key}": value for key, value in settings.items()},
    }


def differences(
    one: str, ours: Mapping[str, object], other: str, theirs: Mapping[str, object]
) -> list[str]:
    return [
        printable(f"  {fact}: {ours.get(fact)} on {one}, {theirs.get(fact)} on {other}")
        for fact in {**ours, **theirs}
        if ours.get(fact) != theirs.get(fact)
    ]


def mismatch(found: list[str], rank: int, advice: str) -> PartyError:
    title = "the parties were started with a mismatch:"
    return PartyError("\n".join([title, *found, advice]), rank)


def printable(value: object) -> str:
    """Another host's text, with nothing in it that a terminal would act on."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(value)[:500])

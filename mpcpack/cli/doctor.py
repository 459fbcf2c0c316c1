import math
import os
import platform
from importlib import metadata

import click

from mpcpack import compat
from mpcpack._text import table
from mpcpack.cli.jobs import check_roster_options, roster_options, usage_errors
from mpcpack.runtime.parties import launch

_WAIT_SECONDS = 10.0
_PACKAGES = ("mpcpack", "crypten", "torch", "numpy", "onnx", "pytest", "tenseal", "concrete-python")
_FACTORS = (6.0, 7.0)


@click.command("doctor")
@roster_options
@click.option(
    "--wait",
    type=click.FloatRange(0, 1e8, min_open=True),
    metavar="SECONDS",
    help=f"With --roster: how long to keep trying; by default {_WAIT_SECONDS:g}.",
)
def command(roster: str | None, key: str | None, listen: str | None, wait: float | None) -> None:
    """Check this installation, or the links of a roster.

    Alone, it prints versions and active repairs, and runs a two-party product. With --roster and
    --key, it says which peers can be reached and verified. A peer answers while it runs
    `mpcpack party`, which this does not disturb, or `mpcpack doctor`.
    """
    check_roster_options(roster, key, listen=listen, wait=wait)
    if roster is not None and key is not None:
        _examine_roster(roster, key, listen, wait or _WAIT_SECONDS)
    else:
        _examine_installation()


def _examine_roster(file: str, key: str, listen: str | None, seconds: float) -> None:
    from mpcpack.runtime.hosts import joining
    from mpcpack.runtime.hosts.tls import keys, reach
    from mpcpack.runtime.hosts.tls.roster import load_roster

    with usage_errors():
        roster = load_roster(file, key)
        address = joining.local_address(roster, listen)
    for member in roster.members:
        name = os.path.basename(member.certificate_file or "")
        click.echo(f"{name}  SHA-256 {keys.fingerprint(member.certificate)}")
    findings = reach.examine(roster, address, seconds)
    click.echo()
    for rank, finding in sorted(findings.items()):
        click.echo(f"{roster.title(rank)} at {roster.members[rank].address}: {finding.text}")
    if unsound := [roster.members[rank].name for rank, one in findings.items() if not one.sound]:
        raise click.ClickException(
            f"Not ready: {', '.join(unsound)}. A peer answers only while it runs `mpcpack party` "
            "or `mpcpack doctor`; --wait gives it longer."
        )
    click.echo("ok")


def _examine_installation() -> None:
    click.echo(f"{'python':<16} {platform.python_version()}")
    for name in _PACKAGES:
        versions = (installed.version for installed in metadata.distributions(name=name))
        click.echo(f"{name:<16} {next(versions, 'not installed')}")
    is_off = os.environ.get("MPCPACK_NO_HOOK", "0") not in ("", "0")
    click.echo(f"{'import hook':<16} {'off (MPCPACK_NO_HOOK)' if is_off else 'on'}\n")

    (patches, product), (_, their_product) = launch(_examine_rank, timeout=60)
    click.echo("\n".join(table(sorted(patches, key=lambda patch: patch[0] != "repair"))))

    left, right = _FACTORS
    click.echo(f"\ntwo-party product: {left:g} x {right:g} = {product:.4g}")
    if product != their_product or not math.isclose(product, left * right, abs_tol=0.01):
        raise click.ClickException("The product is wrong. This installation cannot be trusted.")
    click.echo("ok")


def _examine_rank() -> tuple[list[tuple[str, str, str]], float]:
    """Runs in each of two parties: the patches in force there, and a product of their secrets."""
    import crypten

    patches = [(patch.kind, patch.name, patch.reason) for patch in compat.active_patches()]
    patches += [("not applied", patch.name, str(why)) for patch, why in compat.skipped_patches()]
    own = _FACTORS[crypten.communicator.get().get_rank()]
    product = crypten.cryptensor(own, src=0) * crypten.cryptensor(own, src=1)
    return patches, product.get_plain_text().item()

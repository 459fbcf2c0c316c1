import math
import os

import click

from mpcpack.cli.jobs import check_roster_options, roster_options, usage_errors
from mpcpack.runtime import health, launch

_WAIT_SECONDS = 10.0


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
    for name, version in health.versions().items():
        click.echo(f"{name:<16} {version}")
    hook = (
        "off (MPCPACK_NO_HOOK)" if os.environ.get("MPCPACK_NO_HOOK", "0") not in ("", "0") else "on"
    )
    click.echo(f"{'import hook':<16} {hook}\n")

    (patches, product), (_, their_product) = launch(health.examine_rank, timeout=60)
    width = max(len(name) for _, name, _ in patches)
    for kind, name, reason in sorted(patches, key=lambda patch: patch[0] != "repair"):
        click.echo(f"{kind:<11} {name:<{width}}  {reason}")

    left, right = health.FACTORS
    click.echo(f"\ntwo-party product: {left:g} x {right:g} = {product:.4g}")
    if product != their_product or not math.isclose(product, left * right, abs_tol=0.01):
        raise click.ClickException("The product is wrong. This installation cannot be trusted.")
    click.echo("ok")

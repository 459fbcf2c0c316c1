import math
import os

import click

from mpcpack.runtime import health, launch


@click.command("doctor")
def command() -> None:
    """Print versions and active repairs, then run a two-party product."""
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

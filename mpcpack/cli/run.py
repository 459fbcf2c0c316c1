from typing import Any

import click

from mpcpack.cli.jobs import SCRIPT_COMMAND, job_options, options_among, show_job, usage_errors
from mpcpack.runtime.options import parse_options
from mpcpack.runtime.scripts import Script


@click.command("run", context_settings=SCRIPT_COMMAND)
@click.option("-n", "--world-size", default=2, show_default=True, help="The number of parties.")
@click.option("--transport", type=click.Choice(["gloo", "shm"]), help="The default is gloo.")
@job_options
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(world_size: int, script: str, arguments: tuple[str, ...], **flags: Any) -> None:
    """Run a CrypTen script on every rank, on this machine.

    The exit code is that of the rank that failed first, or 124 after a timeout.
    """
    job = Script(script, arguments, flags["is_module"])
    with usage_errors():
        job.check()
        options = parse_options(world_size, options_among(flags))
    show_job(
        lambda pool, call, *rest: pool.run(*call, *rest), job, options, range(world_size), flags
    )

from pathlib import Path
from typing import Any

import click

from mpcpack.cli.jobs import SCRIPT_COMMAND, job_options, show_job, usage_errors
from mpcpack.runtime.options import parse_options
from mpcpack.runtime.scripts import Script


@click.command("run", context_settings=SCRIPT_COMMAND)
@click.option("-n", "--world-size", default=2, show_default=True, help="The number of parties.")
@click.option("--transport", type=click.Choice(["gloo", "shm"]), help="The default is gloo.")
@job_options(script_required=True)
def command(
    world_size: int,
    script: str,
    arguments: tuple[str, ...],
    is_module: bool,
    cost: bool,
    trace: Path | None,
    log_dir: Path | None,
    **given: Any,
) -> None:
    """Run a CrypTen script on every rank, on this machine.

    The exit code is that of the rank that failed first, or 124 after a timeout.
    """
    job = Script(script, arguments, is_module)
    with usage_errors():
        job.check()
        options = parse_options(world_size, given)
    show_job(
        lambda pool, console: pool.run(job, (), {}, options, console, timeline=bool(trace)),
        options,
        range(world_size),
        cost=cost,
        trace=trace,
        log_dir=log_dir,
    )

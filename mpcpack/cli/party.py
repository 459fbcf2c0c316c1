from pathlib import Path
from typing import Any

import click

from mpcpack.cli.jobs import SCRIPT_COMMAND, job_options, show_job, usage_errors
from mpcpack.runtime.hosts import schedulers
from mpcpack.runtime.hosts.joining import JOIN_SECONDS, join_job, parse_place
from mpcpack.runtime.scripts import Script


@click.command("party", context_settings=SCRIPT_COMMAND)
@click.option("--rank", type=int, envvar=schedulers.RANK_VARIABLES, show_envvar=True)
@click.option(
    "-n",
    "--world-size",
    type=int,
    required=True,
    envvar=schedulers.WORLD_SIZE_VARIABLES,
    show_envvar=True,
    help="The number of parties, without the dealer.",
)
@click.option(
    "--master-addr",
    envvar="MASTER_ADDR",
    show_envvar=True,
    default=schedulers.first_slurm_host,
    help="Where rank 0 listens. Under Slurm, the first node.",
)
@click.option(
    "--master-port", default=29500, envvar="MASTER_PORT", show_envvar=True, show_default=True
)
@click.option("--dealer", is_flag=True, help="Be the TTP provider's dealer. Needs no SCRIPT.")
@click.option("--interface", help="The network interface; by default the one towards the master.")
@click.option(
    "--join-timeout",
    type=float,
    metavar="SECONDS",
    help=f"How long to wait for the others; by default {JOIN_SECONDS:g}, or a shorter --timeout.",
)
@job_options(script_required=False)
def command(
    rank: int | None,
    world_size: int,
    master_addr: str | None,
    master_port: int,
    dealer: bool,
    script: str | None,
    arguments: tuple[str, ...],
    is_module: bool,
    cost: bool,
    trace: Path | None,
    log_dir: Path | None,
    **given: Any,
) -> None:
    """Run one party of a job whose other parties run elsewhere.

    Start it once on each host, in any order, by hand or under torchrun or Slurm. The traffic is
    neither encrypted nor authenticated.
    """
    if dealer:
        if given["provider"] == "TFP":
            raise click.UsageError("--dealer belongs to the TTP provider; TFP has no dealer.")
        rank, given["provider"] = world_size, "TTP"
    if rank is None:
        raise click.UsageError("Pass --rank or --dealer, or start this under torchrun or srun.")
    if master_addr is None:
        raise click.UsageError("Pass --master-addr, the address of rank 0's host.")
    job = Script(script or "", arguments, is_module)
    with usage_errors():
        place, options = parse_place(rank, world_size, master_addr, master_port, given)
        if rank < world_size:
            if script is None:
                raise ValueError("Name the SCRIPT that this party runs.")
            job.check()
    show_job(
        lambda pool, console: join_job(
            pool, (job, (), {}), place, options, console, timeline=bool(trace)
        ),
        options,
        range(rank, rank + 1),
        cost=cost,
        trace=trace,
        log_dir=log_dir,
    )

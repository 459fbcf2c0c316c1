from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from mpcpack.cli.jobs import SCRIPT_COMMAND, job_options, show_job, usage_errors
from mpcpack.cli.rosters import check_roster_options, roster_options
from mpcpack.runtime.hosts import schedulers
from mpcpack.runtime.hosts.joining import JOIN_SECONDS, Rendezvous, join_job, parse_place
from mpcpack.runtime.options import Options
from mpcpack.runtime.scripts import Script

_CLUSTER_FLAGS = ("rank", "world_size", "master_addr", "master_port", "dealer", "interface")


@click.command("party", context_settings=SCRIPT_COMMAND)
@roster_options
@click.option(
    "--allow-different-programs",
    is_flag=True,
    help="With --roster: do not compare the parties' scripts. All parties must pass it.",
)
@click.option("--rank", type=int, envvar=schedulers.RANK_VARIABLES, show_envvar=True)
@click.option(
    "-n",
    "--world-size",
    type=int,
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
    roster: str | None,
    key: str | None,
    listen: str | None,
    allow_different_programs: bool,
    rank: int | None,
    world_size: int | None,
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

    Start it once on each host, in any order, by hand or under torchrun or Slurm.

    Between organisations, pass --roster and --key: all traffic goes through mutual TLS, and the
    defaults are the native engine and the roster's dealer, who needs no SCRIPT.

    Inside one cluster, pass --rank, --world-size and --master-addr: that traffic is neither
    encrypted nor authenticated.
    """
    check_roster_options(
        roster, key, listen=listen, allow_different_programs=allow_different_programs
    )
    job = Script(script or "", arguments, is_module)
    with usage_errors():
        if roster is not None and key is not None:
            from mpcpack.runtime.hosts.tls.joining import join_roster, parse_membership

            _refuse_cluster_flags()
            del given["interface"]
            given["allow_different_programs"] = allow_different_programs
            membership, options = parse_membership(roster, key, listen, given)
            rank, join = membership.roster.rank, partial(join_roster, membership=membership)
        else:
            place, options = _cluster_place(
                rank, world_size, master_addr, master_port, dealer, given
            )
            rank, join = place.rank, partial(join_job, place=place)
        if rank < options.world_size:
            if script is None:
                raise ValueError("Name the SCRIPT that this party runs.")
            job.check()
    if roster is None:
        click.echo(
            "mpcpack: the links are in the clear, so whoever reads them can add up the shares; "
            "--roster encrypts them.",
            err=True,
        )
        if options.seed is not None:
            click.echo("mpcpack: a seed is set, and whoever knows it knows every mask.", err=True)
    show_job(
        lambda pool, console: join(
            pool, (job, (), {}), options=options, console=console, timeline=bool(trace)
        ),
        options,
        range(rank, rank + 1),
        cost=cost,
        trace=trace,
        log_dir=log_dir,
    )


def _refuse_cluster_flags() -> None:
    """Their variables are no mistake: torchrun and Slurm set them whatever the command."""
    context = click.get_current_context()
    for name in _CLUSTER_FLAGS:
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise ValueError(
                f"--{name.replace('_', '-')} does not go with --roster: the roster has the "
                "addresses, and the key tells this host's rank, or that it is the dealer."
            )


def _cluster_place(
    rank: int | None,
    world_size: int | None,
    master_addr: str | None,
    master_port: int,
    dealer: bool,
    given: dict[str, Any],
) -> tuple[Rendezvous, Options]:
    if world_size is None:
        raise ValueError("Pass --roster and --key; or, inside one cluster, -n / --world-size.")
    if dealer:
        if given["provider"] == "TFP":
            raise ValueError("--dealer belongs to the TTP provider; TFP has no dealer.")
        rank, given["provider"] = world_size, "TTP"
    if rank is None:
        raise ValueError("Pass --rank or --dealer, or start this under torchrun or srun.")
    if master_addr is None:
        raise ValueError("Pass --master-addr, the address of rank 0's host.")
    return parse_place(rank, world_size, master_addr, master_port, given)

from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from mpcpack.cli import jobs
from mpcpack.runtime.hosts import schedulers
from mpcpack.runtime.hosts.schedulers import JOIN_SECONDS
from mpcpack.runtime.scripts import Script

_CLUSTER_FLAGS = (
    "rank",
    "world_size",
    "master_addr",
    "master_port",
    "dealer",
    "interface",
    "secret",
)


@click.command("party", context_settings=jobs.SCRIPT_COMMAND)
@jobs.roster_options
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
@click.option(
    "--secret",
    metavar="FILE",
    help="The cluster's common secret, made on first use; by default ~/.config/mpcpack/secret.",
)
@click.option("--interface", help="The network interface; by default the one towards the master.")
@click.option(
    "--join-timeout",
    type=float,
    metavar="SECONDS",
    help=f"How long to wait for the others; by default {JOIN_SECONDS:g}, or a shorter --timeout.",
)
@jobs.job_options
@click.argument("script", required=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(roster: str | None, key: str | None, world_size: int | None, **flags: Any) -> None:
    """Run one party of a job whose other parties run elsewhere.

    Start it once on each host, in any order, by hand or under torchrun or Slurm.

    Between organisations, pass --roster and --key. Inside one cluster, pass --rank, --world-size
    and --master-addr, and give every host the same secret file. Either way all traffic goes through
    mutual TLS. A dealer needs no SCRIPT, and two parties need no dealer.
    """
    from mpcpack.runtime.hosts import joining

    only_with_a_roster = {name: flags[name] for name in ("listen", "allow_different_programs")}
    jobs.check_roster_options(roster, key, **only_with_a_roster)
    job = Script(flags["script"] or "", flags["arguments"], flags["is_module"])
    place: joining.Membership | joining.Cluster
    with jobs.usage_errors():
        if roster is not None and key is not None:
            _refuse_cluster_flags()
            given = jobs.options_among(flags, "join_timeout", "allow_different_programs")
            place, options = joining.parse_membership(roster, key, flags["listen"], given)
        else:
            cluster = _cluster_place(world_size, flags)
            given = jobs.options_among(flags, "join_timeout", "interface", "secret")
            place, options = joining.parse_cluster(*cluster, flags["master_port"], given)
        if place.rank < options.world_size:
            if not job.target:
                raise ValueError("Name the SCRIPT that this party runs.")
            job.check()
    if options.seed is not None:
        click.echo("mpcpack: a seed is set, and whoever knows it knows every mask.", err=True)
    own = range(place.rank, place.rank + 1)
    jobs.show_job(partial(joining.join_job, place), job, options, own, flags)


def _refuse_cluster_flags() -> None:
    """Their variables are no mistake: torchrun and Slurm set them whatever the command."""
    context = click.get_current_context()
    for name in _CLUSTER_FLAGS:
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise ValueError(
                f"--{name.replace('_', '-')} does not go with --roster: the roster has the "
                "addresses, and the key tells this host's rank, or that it is the dealer."
            )


def _cluster_place(world_size: int | None, flags: dict[str, Any]) -> tuple[int, int, str]:
    if world_size is None:
        raise ValueError("Pass --roster and --key; or, inside one cluster, -n / --world-size.")
    if flags["dealer"]:
        if (provider := flags["provider"]) not in (None, "TTP"):
            raise ValueError(f"--dealer belongs to the TTP provider; {provider} has no dealer.")
        flags.update(rank=world_size, provider="TTP")
    if flags["rank"] is None:
        raise ValueError("Pass --rank or --dealer, or start this under torchrun or srun.")
    if flags["master_addr"] is None:
        raise ValueError("Pass --master-addr, the address of rank 0's host.")
    return flags["rank"], world_size, flags["master_addr"]

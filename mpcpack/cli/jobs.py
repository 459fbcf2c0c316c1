"""What the commands that run a job share: their options, and how they show it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, TextIO

import click

from mpcpack.errors import PartyError, explaining
from mpcpack.packing.files import atomic_write
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.options import ENGINES, OPTION_NAMES, PROVIDERS, Options
from mpcpack.runtime.processes.console import Console, Stream
from mpcpack.runtime.processes.pool import Outcome, Pool
from mpcpack.runtime.scripts import Script, exit_code
from mpcpack.wire.records import chrome_trace

# Whatever follows the script belongs to the script.
SCRIPT_COMMAND = {"allow_interspersed_args": False}

Flags = Mapping[str, Any]  # a command's parameters, by name
Decorator = Callable[[Any], Any]

usage_errors = partial(explaining, "", (ValueError, TypeError), click.UsageError)


def _together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda made, option: option(made), reversed(options), command)


roster_options = _together(
    click.option("--roster", metavar="FILE", help="Who takes part, for a job over mutual TLS."),
    click.option("--key", metavar="FILE", help="This host's key, from `mpcpack keygen`."),
    click.option(
        "--listen",
        metavar="HOST:PORT",
        help="The local address, where it is not the roster's, as behind NAT.",
    ),
)

job_options = _together(
    click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for python -m."),
    click.option(
        "--engine",
        type=click.Choice(ENGINES),
        help="Whose protocols compute: mpcpack's own (the default), or CrypTen's.",
    ),
    click.option(
        "--provider",
        type=click.Choice(PROVIDERS, case_sensitive=False),
        metavar="|".join(PROVIDERS),
        help="Who makes the masks: a dealer, two parties together, or rank 0, which learns all.",
    ),
    click.option(
        "--config",
        type=click.Path(exists=True, dir_okay=False),
        help="A CrypTen YAML config; it may hold only some keys.",
    ),
    click.option("--seed", type=int, help="Repeat a run exactly. For tests: it fixes the masks."),
    click.option("--timeout", type=float, metavar="SECONDS", help="End the job after this long."),
    click.option("--checks/--no-checks", default=True, help="Check that the ranks stay in step."),
    click.option(
        "--check-overflow/--no-check-overflow",
        default=True,
        help="Stop at a result that does not fit the ring.",
    ),
    click.option("--network", type=click.Choice(["lan", "wan"]), help="Slow the messages down."),
    click.option("--cost", is_flag=True, help="Print rounds and bytes by rank, line and layer."),
    click.option(
        "--trace",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Write a timeline of each rank's messages, for Perfetto.",
    ),
    click.option(
        "--log-dir",
        type=click.Path(file_okay=False, path_type=Path),
        help="Also append each rank's output to a file in this folder.",
    ),
)


def check_roster_options(roster: str | None, key: str | None, **dependent: object) -> None:
    if roster is not None and key is None:
        raise click.UsageError("--roster needs --key, this host's own from `mpcpack keygen`.")
    for name, value in {"key": key, **dependent}.items():
        if roster is None and value:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --roster.")


def options_among(flags: Flags, *own: str) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name in (*OPTION_NAMES, *own)}


class _PrefixedConsole(Console):
    def __init__(self, world_size: int, log_dir: Path | None, cleanup: ExitStack) -> None:
        super().__init__()
        self._world_size, self._log_dir, self._cleanup = world_size, log_dir, cleanup
        self._logs: dict[int, TextIO] = {}

    def log(self, rank: int) -> TextIO | None:
        if self._log_dir is not None and rank not in self._logs:
            self._log_dir.mkdir(parents=True, exist_ok=True)
            path = self._log_dir / f"{self._name(rank).replace(' ', '')}.log"
            self._logs[rank] = self._cleanup.enter_context(path.open("a", 1, "utf-8"))
        return self._logs.get(rank)

    def show(self, rank: int, stream: Stream, text: str) -> None:
        text = text if text.endswith(("\n", "\r")) else text + "\n"
        if log := self.log(rank):
            log.write(text)
        lines = text.splitlines(keepends=True)
        super().show(rank, stream, "".join(f"[{self._name(rank)}] {line}" for line in lines))

    def _name(self, rank: int) -> str:
        return party_name(rank, self._world_size).removeprefix("the ")


def show_job(
    run: Callable[..., Outcome], job: Script, options: Options, ranks: range, flags: Flags
) -> None:
    """`run` gets a pool, the call, the options and a console."""
    trace = flags["trace"]
    with ExitStack() as cleanup:
        # Files that cannot be written should say so before the job, not after it.
        trace_file = trace and cleanup.enter_context(atomic_write(trace, overwrite=True))
        console = _PrefixedConsole(options.world_size, flags["log_dir"], cleanup)
        for rank in ranks:
            console.log(rank)
        if options.world_size > 1 and options.crypten_config()["mpc"]["provider"] == "TFP":
            click.echo(
                "mpcpack: rank 0 is the dealer (TFP provider) and can learn every secret; "
                "--provider TTP adds a separate one.",
                err=True,
            )
        pool = cleanup.enter_context(closing(Pool()))
        try:
            outcome = run(pool, (job, (), {}), replace(options, timeline=bool(trace)), console)
        except PartyError as error:
            message = f"{type(error).__name__}: {error}"
            click.echo(message, err=True)
            if error.rank is not None and error.rank in ranks and (log := console.log(error.rank)):
                print(message, file=log)
            raise SystemExit(exit_code(error, pool.failures)) from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        if flags["cost"] and outcome.ledgers:  # the dealer is not told
            click.echo(outcome.cost)
        if trace_file:
            trace_file.write(chrome_trace(outcome.timelines).encode())

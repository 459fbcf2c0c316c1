import click

from mpcpack.cli.jobs import usage_errors


@click.command("keygen")
@click.argument("name")
def command(name: str) -> None:
    """Write NAME.key and NAME.crt, by which a roster knows this host.

    Keep the key, and send the certificate to the other parties.
    """
    from mpcpack.runtime.hosts.tls import keys

    with usage_errors():
        key, certificate = keys.generate(name)
    click.echo(f"Wrote {key}, which stays on this host, and {certificate}, for the others.")
    click.echo(f"SHA-256 fingerprint: {keys.fingerprint(keys.read_certificate(certificate))}")

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import mpcpack
from mpcpack.runtime.hosts.tls import keys

NAMES = ("alice", "bob", "carol")


class Organisations:
    """Alice, Bob and their dealer Carol, each with a key and a loopback port, and each a thread."""

    def __init__(self, folder, cleanup):
        self.folder, self._cleanup = folder, cleanup
        self._threads = cleanup.enter_context(ThreadPoolExecutor(8))
        self.ports = {name: self.reserve_port() for name in NAMES}
        for name in (*NAMES, "mallory"):
            keys.generate(str(folder / name))
        self.roster = self.write_roster("roster.toml")

    def reserve_port(self):
        holder = self._cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def write_roster(
        self, file, parties=NAMES[:2], dealer="carol", host="127.0.0.1", **certificates
    ):
        tables = [("[[party]]", name) for name in parties] + [("[dealer]", dealer)] * bool(dealer)
        (self.folder / file).write_text(
            "\n".join(
                f'{table}\nname = "{name}"\naddress = "{host}:{self.ports[name]}"\n'
                f'certificate = "{certificates.get(name, name)}.crt"\n'
                for table, name in tables
            )
        )
        return self.folder / file

    def key(self, name):
        return self.folder / f"{name}.key"

    def start(self, name, fn=print, *args, **options):
        """A future of the member's result, or of its PartyError."""
        options = {"roster": self.roster, "key": self.key(name), "timeout": 120, **options}

        def run():
            try:
                return mpcpack.join(fn, *args, **options)
            except mpcpack.PartyError as error:
                return error

        return self._threads.submit(run)

    def run(self, fn, names=NAMES, **options):
        """An option that has a member's name holds options for that member alone."""
        own = {name: options.pop(name, {}) for name in names}
        started = [self.start(name, **{"fn": fn, **options, **own[name]}) for name in names]
        return [future.result() for future in started]

    def connect(self, name):
        """A plain connection to a member's port."""
        connection = self._cleanup.enter_context(socket.socket())
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.ports[name]))
        return connection

    def listens(self, name):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.ports[name])) == 0


@pytest.fixture
def sides(tmp_path):
    with ExitStack() as cleanup:
        yield Organisations(tmp_path, cleanup)

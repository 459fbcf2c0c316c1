"""One rank in the pytest process."""

import json
import socket
import subprocess
import sys

import pytest

PYTEST = ("-m", "pytest", "--disable-plugin-autoload", "-p", "mpc")


@pytest.fixture(autouse=True)
def as_if_first_session(monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setattr("mpcpack.runtime.processes.forking.away_from_debuggers", False)


def test_it_runs_here_like_any_rank_and_leaves_nothing_behind(pytester, write, run):
    pytester.makeconftest("""
        import copyreg, os, random, sys
        import crypten, numpy, pytest, torch
        from mpcpack.compat import keystreams, parties, stubs
        from mpcpack.runtime import identity

        def state():
            return {
                "environment": {**os.environ, "PYTEST_CURRENT_TEST": ""},
                "process": (os.getcwd(), sys.path[:], sys.gettrace(), sys.breakpointhook),
                "pickling": dict(copyreg.dispatch_table),
                "random": (random.getstate(), numpy.random.get_state()[1].tolist()),
                "torch": (torch.get_default_dtype(), torch.is_grad_enabled()),
                "generator": torch.get_rng_state().tolist(),
                "group": (torch.distributed.is_initialized(), torch.distributed.send),
                "crypten": (crypten.is_initialized(), crypten.init, parties.config_snapshot()),
                "keys": (keystreams.Keys.current, dict(crypten.generators), identity._party),
                "observers": [stub.hooks[:] for stub in stubs._stubs.values()],
            }

        @pytest.fixture(autouse=True)
        def unchanged():
            before = state()
            yield
            assert state() == before

        @pytest.fixture
        def pid():
            return os.getpid()
    """)
    write("""
        import threading
        import mpcpack
        THREADS = set(threading.enumerate())

        @pytest.mark.mpc(provider="TTP", transport="shm", world_size=3, timeout=0.01)
        def test_here(party, pid, caplog):
            assert (os.getpid() == pid) == (party.rank == 1)
            x = crypten.cryptensor(torch.arange(20_000.0) - 5, src=1)
            assert (x > 0).sum().get_plain_text().item() == 19_994
            logging.warning("from %d", party.rank)
            assert caplog.messages == [f"from {party.rank}"]
            warnings.warn("once")
            os.environ["LEFT"] = "behind"
            os.chdir("/")
            torch.set_default_dtype(torch.float64)
            crypten.cfg.encoder.precision_bits = 8

        class TestClass:
            @pytest.fixture(scope="class")
            @classmethod
            def kept(cls, party):
                return crypten.cryptensor([3.0])

            @pytest.mark.parametrize("factor", [1, 2])
            def test_shared(self, kept, factor):
                assert (kept * factor).get_plain_text().item() == 3 * factor

        def test_parties(parties, pid):
            assert parties.run(lambda: os.getpid() == pid) == [False, True]
            with pytest.raises(mpcpack.PartyError, match="no process group"):
                parties.run(lambda: torch.distributed.get_rank())

        @pytest.mark.mpc(world_size=1)
        def test_too_few(pid):
            assert os.getpid() != pid

        def test_fails_here(party):
            assert [party.rank] == [0]

        def test_fails_there(party):
            assert party.rank == 1
            crypten.comm.get().barrier()

        def test_crashes_there(party):
            party.rank or os._exit(3)
            crypten.comm.get().barrier()

        def test_out_of_step(party):
            party.rank and crypten.comm.get().barrier()

        def test_afterwards():
            assert TestClass.test_shared.__globals__ is globals()
            assert set(threading.enumerate()) <= THREADS
    """)
    result = run("--mpc-inline-rank=1")
    result.assert_outcomes(passed=6, failed=4, warnings=2)
    result.stdout.fnmatch_lines(["*Rank 1 of this test is not inline: its world size is 1."])
    for test, text in {
        "test_fails_here": "At index 0 diff: 1 != 0",
        "test_fails_there": "failed on rank 0",
        "test_crashes_there": "rank 0 exited with code 3",
        "test_out_of_step": "DesyncError",
    }.items():
        assert text in result.reports[test].longreprtext


@pytest.mark.slow
def test_a_seed_gives_the_same_shares_and_examples_shrink(write, run):
    write("""
        from hypothesis import given, settings, strategies as st

        def test_shares(party, record_property):
            x = crypten.cryptensor(torch.rand(2))
            record_property(f"rank {party.rank}", (x * x).share.tolist())

        @settings(database=None, derandomize=False)
        @given(st.data())
        def test_examples(party, data):
            assert data.draw(st.integers(0, 7)) < 5
    """)
    apart = run("--mpc-seed=1", "-k", "shares").reports["test_shares"]
    inline = run("--mpc-seed=1", "--mpc-inline-rank=0").reports
    assert len(apart.user_properties) == 2
    assert dict(inline["test_shares"].user_properties) == dict(apart.user_properties)
    assert "assert 5 < 5" in inline["test_examples"].longreprtext


def test_a_rank_below_0_is_refused(run):
    run("--mpc-inline-rank=-1").stderr.fnmatch_lines(["*--mpc-inline-rank must be 0 or more*"])


@pytest.mark.slow
def test_pdb_is_pytests_own_and_opens_in_the_inline_rank(pytester, write):
    pytester.makeconftest("import crypten\ncrypten.init()")
    write("""
        def test_breakpoint(party):
            word = f"rank{party.rank}"
            breakpoint()
            crypten.comm.get().barrier()

        def test_all_fail(party):
            secret = 41 + party.rank
            time.sleep(party.rank)
            assert False

        def test_another_fails(party):
            assert party.rank == 1
            crypten.comm.get().barrier()

        def test_own_party_of_one():
            assert crypten.comm.get().get_world_size() == 1
            assert crypten.cryptensor([3.0]).square().get_plain_text().item() == 9

        def test_quit(party):
            breakpoint()
            crypten.comm.get().barrier()

        def test_not_reached(): pass
    """)
    typed = b"p word * 2\nc\np secret * 100\nc\np party.rank - 7\nc\nq\n"
    arguments = *PYTEST, "--pdb", "--mpc-inline-rank=1"
    result = pytester.run(sys.executable, *arguments, stdin=typed, timeout=300)
    result.stdout.fnmatch_lines(
        ["(Pdb) 'rank1rank1'", "(Pdb) 4200", "(Pdb rank 0) -7", "*Quitting debugger*"]
    )
    result.assert_outcomes(passed=2, failed=2)


@pytest.mark.slow
def test_ctrl_c_ends_a_wait_for_a_rank_that_hangs(pytester, write):
    write("""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have ignored it

        def test_it(party):
            if party.rank == 1:
                time.sleep(1000)
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
            crypten.comm.get().barrier()
    """)
    result = pytester.run(sys.executable, *PYTEST, "--mpc-inline-rank=0", timeout=300)
    assert result.ret == pytest.ExitCode.INTERRUPTED


class Editor:
    """As much of the Debug Adapter Protocol as an editor needs to stop, look and step."""

    def __init__(self, connection):
        connection.settimeout(300)
        self._file, self._number, self._unread = connection.makefile("rwb"), 0, []

    def send(self, command, **arguments):
        self._number += 1
        request = {"seq": self._number, "type": "request", "command": command}
        body = json.dumps({**request, "arguments": arguments}).encode()
        self._file.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._file.flush()

    def expect(self, **fields):
        while not (found := [one for one in self._unread if fields.items() <= one.items()]):
            size = int(self._file.readline().split(b":")[1])
            self._file.readline()
            self._unread.append(json.loads(self._file.read(size)))
        self._unread.remove(found[0])
        assert found[0].get("success", True), found[0]
        return found[0].get("body")

    def ask(self, command, **arguments):
        self.send(command, **arguments)
        return self.expect(request_seq=self._number)

    def stop(self):
        """The thread and its frame."""
        thread = self.expect(event="stopped")["threadId"]
        return thread, self.ask("stackTrace", threadId=thread)["stackFrames"][0]

    def locals(self, frame):
        scope = self.ask("scopes", frameId=frame["id"])["scopes"][0]["variablesReference"]
        found = self.ask("variables", variablesReference=scope)["variables"]
        return {variable["name"]: variable["value"] for variable in found}

    def close(self):
        self._file.close()


@pytest.mark.slow
def test_debugpy_stops_reads_a_local_and_steps_over_a_comparison(pytester, write):
    path = write("""
        @pytest.mark.mpc(timeout=0.5)
        def test_it(party):
            mine = 10 * party.rank + 5
            x = crypten.cryptensor([float(mine)], src=1)
            larger = (x > 12).get_plain_text().item()
            assert larger == 1
    """)
    line = next(n for n, text in enumerate(path.read_text().splitlines(), 1) if "x > 12" in text)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    debugpy = "-m", "debugpy", "--listen", f"127.0.0.1:{port}", "--wait-for-client"
    command = [sys.executable, "-Xfrozen_modules=off", *debugpy, *PYTEST, "--mpc-inline-rank=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with _connect(port, process) as connection:
                editor = Editor(connection)
                editor.ask("initialize", adapterID="debugpy", pathFormat="path")
                editor.send("attach", justMyCode=True)
                editor.expect(event="initialized")
                editor.ask(
                    "setBreakpoints", source={"path": str(path)}, breakpoints=[{"line": line}]
                )
                editor.ask("configurationDone")

                thread, frame = editor.stop()
                assert frame["line"] == line and editor.locals(frame)["mine"] == "15"
                editor.ask("evaluate", expression="time.sleep(1)", frameId=frame["id"])
                editor.ask("next", threadId=thread)
                thread, frame = editor.stop()
                assert frame["line"] == line + 1 and editor.locals(frame)["larger"] == "1"
                editor.ask("continue", threadId=thread)
                editor.expect(event="terminated")
                editor.close()
            assert "1 passed" in process.communicate(timeout=300)[0]
        finally:
            process.kill()


def _connect(port, process):
    while True:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.1)
        try:
            return socket.create_connection(("127.0.0.1", port))
        except ConnectionRefusedError:
            pass

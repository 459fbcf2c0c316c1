"""The kinds of program that launch parties, and what is left when they end."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

import mpcpack

UNGUARDED = """
import os.path, sys, xml.dom.minidom
import mpcpack
print("top level")
count = 0
def bump():
    global count
    count += 1
class Box:
    def __init__(self, value): self.value = value
@mpcpack.run_multiprocess(2)
def job(offset):
    bump()
    return Box(offset + count + mpcpack.current_party().rank), xml.dom.minidom.__name__
print([(box.value, type(box) is Box, name) for box, name in job(10)], "torch" in sys.modules)
"""

LINGERING = """
import os, subprocess, sys, time, mpcpack
def linger():
    helper = subprocess.Popen(["sleep", "600"])
    print("ready", flush=True)
    time.sleep(600)
mpcpack.launch(linger, provider="TTP", transport="shm")
"""


def alive(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, processes))


@pytest.mark.parametrize("arguments", [["unguarded.py"], ["-c", "import unguarded"]])
def test_a_script_without_a_guard_runs_its_top_level_once(tmp_path, arguments):
    (tmp_path / "unguarded.py").write_text(UNGUARDED)
    command = [sys.executable, "-W", "error", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    expected = [(11, True, "xml.dom.minidom"), (12, True, "xml.dom.minidom")]
    assert (done.stdout, done.stderr) == (f"top level\n{expected} False\n", "")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_a_notebook_cell_shows_the_ranks_prints(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, client = start_new_kernel(startup_timeout=120)
    shown = []
    try:
        client.execute_interactive(
            "import mpcpack\n"
            "def job():\n    print('from', mpcpack.current_party().rank); return 5\n"
            "print(mpcpack.launch(job))",
            output_hook=lambda message: shown.append(message["content"].get("text", "")),
            timeout=120,
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert sorted("".join(shown).splitlines()) == ["[5, 5]", "from 0", "from 1"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_caller_that_is_stopped(tmp_path, wait_until, stop):
    with subprocess.Popen(
        [sys.executable, "-c", LINGERING],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as caller:
        assert [caller.stdout.readline() for _ in range(2)] == [b"ready\n"] * 2
        family = psutil.Process(caller.pid).children(recursive=True)
        assert len(family) == 6  # the fork server, two ranks with a helper each, and the dealer
        listening = {
            link.laddr.ip.removeprefix("::ffff:")
            for process in family
            for link in process.net_connections()
            if link.status == psutil.CONN_LISTEN
        }
        assert listening == {"127.0.0.1"}
        used = {one.path for each in family for one in (*each.open_files(), *each.memory_maps())}
        caller.send_signal(stop)
        assert caller.wait(60) != 0
    assert wait_until(lambda: not alive(family), 10)
    assert list(tmp_path.iterdir()) == []
    assert not [path for path in used if path.startswith("/dev/shm") and os.path.exists(path)]


def test_a_caller_that_never_launches_does_not_wait_for_the_import(wait_until):
    code = "import mpcpack; mpcpack.Parties(); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as caller:
        caller.stdout.readline()
        (server,) = psutil.Process(caller.pid).children()
        caller.kill()
    assert wait_until(lambda: not alive([server]), 10)


def test_jobs_side_by_side_do_not_clash():
    with ThreadPoolExecutor(4) as pool:
        ports = list(pool.map(lambda _: mpcpack.launch(os.getenv, "MASTER_PORT"), range(4)))
    assert all(first == second for first, second in ports)


def test_launches_and_failures_leave_no_descriptor():
    mpcpack.launch(os.getpid)
    gc.collect()
    before = psutil.Process().num_fds()
    mpcpack.launch(os.getpid, transport="shm")
    with pytest.raises(mpcpack.PartyError):
        mpcpack.launch(os.abort)
    assert psutil.Process().num_fds() <= before  # an earlier test's may have closed meanwhile


def test_forgotten_parties_end(wait_until):
    pids = mpcpack.Parties().run(os.getpid)
    assert wait_until(lambda: not any(map(psutil.pid_exists, pids)), 10)


def test_importing_mpcpack_and_asking_for_help_load_no_torch():
    code = (
        "import sys, mpcpack.cli\n"
        "mpcpack.cli.main(['--help'], standalone_mode=False)\n"
        "assert not {'torch', 'crypten', 'onnx'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "declassify" in done.stdout


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_caller_gets_ranks_of_its_own(warm):
    parties, context = warm(), multiprocessing.get_context("fork")
    ours, (reader, writer) = parties.run(os.getpid), context.Pipe(duplex=False)

    def in_child():
        with parties:
            writer.send(parties.run(os.getpid))

    child = context.Process(target=in_child)
    # As if another thread were in the middle of a job.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(parties._pool.lock.acquire).result()
        child.start()
        thread.submit(parties._pool.lock.release).result()
    try:
        assert reader.poll(120)
        assert not set(reader.recv()) & set(ours)
        child.join(60)
    finally:
        child.kill()
    assert parties.run(os.getpid) == ours


def test_a_deleted_working_folder_is_an_error(warm, tmp_path, monkeypatch):
    started = warm()
    started.run(os.getpid)
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    for parties in (started, mpcpack.Parties()):
        with pytest.raises(FileNotFoundError, match="working folder has been deleted"):
            parties.run(os.getpid)

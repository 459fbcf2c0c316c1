"""Systems that lack Linux's calls, or limit what a process may use."""

import math
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from crypten import communicator

import mpcpack
from mpcpack import _system
from mpcpack.runtime import environment

V1, V2 = "4:memory:/other\n2:cpu,cpuacct:/docker/a\n", "0::/pods/a\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (V2, {"pods/a/cpu.max": "max 100000\n", "pods/cpu.max": "250000 100000\n"}, 2.5),
        (V2, {"cpu.max": "50000 100000\n"}, 0.5),
        (V2, {"pods/b/cpu.max": "50000 100000\n"}, math.inf),
        (V1, {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
    ],
)
def test_the_quota_is_that_of_the_strictest_control_group(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _system._cpu_quota(str(tmp_path)) == cores


def test_threads_follow_the_quota(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(_system, "_cpu_quota", lambda: 6.5)
    assert environment.capture(2).threads == 3


def exchange_all_sizes():
    """Bursts both ways, of messages that do and do not fit a short log."""
    comm = communicator.get()
    peer, sizes = 1 - comm.get_rank(), [1, 3000, 3000, 3000, 1, 50_000, 1] * 30
    for _ in range(2):
        sends = [comm.isend(torch.full((size,), n), peer) for n, size in enumerate(sizes)]
        for n, size in enumerate(sizes):
            assert comm.recv(torch.zeros(size, dtype=torch.long), peer).unique().tolist() == [n]
        for send in sends:
            send.wait()
        assert comm.all_reduce(torch.ones(200_000)).unique().tolist() == [2]
    links = [os.readlink(f"/proc/self/fd/{fd}") for fd in range(200) if is_open(fd)]
    return any("memfd:mpcpack" in link for link in links)


def is_open(descriptor):
    return os.path.lexists(f"/proc/self/fd/{descriptor}")


@pytest.mark.parametrize(("limit", "uses_memory"), [(250_000, True), (0, False)])
def test_shm_works_under_a_file_size_limit_and_without_pythons_memfd(
    monkeypatch, limit, uses_memory
):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with monkeypatch.context() as patch:  # a real limit here would also cut pytest's own files
        patch.setattr(resource, "getrlimit", lambda _: (limit, limit))
        parties = mpcpack.Parties(transport="shm", timeout=120).__enter__()
    with parties:
        parties.run(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit))
        assert parties.run(exchange_all_sizes) == [uses_memory] * 2


def test_loopback_has_another_name_on_macos(monkeypatch):
    assert _system.loopback_interface() == "lo"
    monkeypatch.setattr(sys, "platform", "darwin")
    assert _system.loopback_interface() == "lo0"


HIDE_LINUX = """
import ctypes, mmap, os, socket
for module, prefixes in (
    (os, ("sched_", "SCHED_", "memfd_", "pidfd_", "eventfd")),
    (mmap, ("MADV_HUGE",)),
    (socket, ("MSG_NOSIGNAL", "SOCK_SEQPACKET")),
):
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
find = ctypes.CDLL.__getitem__
def hide(library, name):
    if name in ("prctl", "memfd_create", "fallocate", "sem_init"):
        raise AttributeError(name)
    return find(library, name)
ctypes.CDLL.__getitem__ = hide
"""

PORTABLE = """
import os, time, mpcpack
def job(large):
    import crypten, torch
    assert not hasattr(os, "sched_getaffinity")
    x = crypten.cryptensor(torch.tensor([3.0]))
    return round((x * x).get_plain_text().item()), len(mpcpack.pack_values(large)) > len(large)
def linger():
    print("ready", flush=True)
    time.sleep(600)
print(mpcpack.launch(job, bytes(5 << 20), transport="shm"), flush=True)
mpcpack.launch(linger)
"""


def test_jobs_run_and_end_without_the_calls_that_only_linux_has(tmp_path, wait_until):
    (tmp_path / "sitecustomize.py").write_text(HIDE_LINUX)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with subprocess.Popen(
        [sys.executable, "-c", PORTABLE],
        env={**os.environ, "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        text=True,
    ) as caller:
        try:
            lines = [caller.stdout.readline() for _ in range(3)]
            assert lines == ["[(9, True), (9, True)]\n", "ready\n", "ready\n"]
            (server,) = psutil.Process(caller.pid).children()
            ranks = server.children()
            server.send_signal(signal.SIGKILL)  # so the ranks have to notice for themselves
        finally:
            caller.kill()

    def is_gone(rank):
        try:
            return rank.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(ranks) == 3  # with the dealer
    assert wait_until(lambda: all(map(is_gone, ranks)))

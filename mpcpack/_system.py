"""Every call that only Linux has, each with what stands in for it elsewhere."""

import ctypes
import fcntl
import math
import mmap
import os
import signal
import socket
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # Python ignores that signal unless told not to

# These come from the C library, since some builds of Python leave out what it has.
_libc = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_PUNCH_HOLE = 3
_SIOCGIFADDR = 0x8915


def usable_cores() -> int:
    """How many cores this process may keep busy, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(cores or 1, _cpu_quota())))


@cache
def _cpu_quota(root: str = "/") -> float:
    """The strictest limit of this process's control groups and those above them, in cores."""
    quotas = [math.inf]
    for group in _control_groups(Path(root)):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                allowed, period = map(int, " ".join((group / n).read_text() for n in names).split())
                quotas.append(allowed / period if allowed > 0 else math.inf)
    return min(quotas)


def _control_groups(root: Path) -> Iterator[Path]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                mount = root / "sys/fs/cgroup" / (controllers and "cpu")
                # A container may have its own group mounted as the top one.
                yield from (mount / group for group in (own, *own.parents))


def loopback_interface() -> str:
    return "lo" if sys.platform == "linux" else "lo0"


def interface_addresses(probe: socket.socket) -> Iterator[tuple[bytes, str]]:
    """This host's addresses in the family of `probe`, each with its interface.

    Elsewhere only loopback is known, and for other routes gloo makes its own guess.
    """
    is_ipv6 = probe.family == socket.AF_INET6
    if sys.platform != "linux":
        yield (
            socket.inet_pton(probe.family, "::1" if is_ipv6 else "127.0.0.1"),
            loopback_interface(),
        )
    elif is_ipv6:
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            address, *_, name = line.split()
            yield bytes.fromhex(address), name
    else:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                request = struct.pack("40s", name.encode())
                yield fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24], name


def end_with_parent(parent: Any) -> None:
    """Has this process killed when `parent`, its `parent_process()`, ends for whatever reason."""

    def die() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def watch() -> None:
        parent.join()
        die()

    if not hasattr(_libc, "prctl"):
        threading.Thread(target=watch, daemon=True).start()
        return
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent.pid:  # it had ended already
        die()


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads started in this block do not take the core from a running thread when they wake.

    Gloo's reader spins on a lock that the sender holds. Left to preempt that sender, it spins for
    a whole time slice, which makes a round four times slower on a machine with few cores.
    """
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    _set_policy(os.SCHED_BATCH)
    try:
        yield
    finally:
        _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    with suppress(OSError):  # some sandboxes forbid it
        os.sched_setscheduler(0, policy, os.sched_param(0))


def prefer_huge_pages(memory: Any) -> None:
    """For a writable buffer that has not been touched: 512 times fewer page faults will fill it."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        skip = -start % mmap.PAGESIZE
        length = (len(memory) - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start + skip), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def memory_file() -> int | None:
    """A file in memory with no name, or None. Where there is one, `sem_init` works as well."""
    if not hasattr(_libc, "memfd_create"):
        return None
    descriptor: int = _libc.memfd_create(b"mpcpack", _MFD_CLOEXEC)
    return descriptor if descriptor >= 0 else None


def give_back(memory_file: int, start: int, size: int) -> None:
    """Frees a range of a memory file, which then reads as zeros."""
    _libc.fallocate(memory_file, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(size))

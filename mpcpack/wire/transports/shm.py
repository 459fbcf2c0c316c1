"""Messages through shared memory, between ranks on one machine.

All ranks hold one anonymous memory file, which the kernel frees when the last of them ends, however
it ends. Each ordered pair of ranks has a log in it. The writer appends messages, and starts over
when the reader has taken them all. Two semaphores count messages written and taken; they also
order the memory accesses, and let a rank sleep while it waits.

A limit on file sizes (`ulimit -f`) shortens the logs. A message that does not fit goes by another
transport, and so do those behind it until the log starts over.
"""

import ctypes
import mmap
import os
import resource
import struct
import sys
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from mpcpack import _system
from mpcpack.wire.transports.interface import Bytes, Message, Transport

_CONTROL_BYTES = 256  # two semaphores and two positions, each on a cache line of its own
_LOG_SPAN = 1 << 38  # only the pages that are written take memory
_KEPT_BYTES = 32 << 20  # a log longer than this makes the writer wait, and is then given back
_SPIN_SECONDS = 300e-6
_LONGEST_PAUSE = 64
_PREFIX = struct.Struct("<HQ")  # header length, body length
_MOST_BUFFERS = 512

_blocking = ctypes.CDLL(None, use_errno=True)
_instant = ctypes.PyDLL(None)  # these calls keep the GIL, which is cheaper


def _largest_file() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def create_memory(processes: int) -> int | None:
    """Makes the file that every rank's transport then opens, if this system allows one."""
    pairs = processes * processes
    size = min(pairs * (_CONTROL_BYTES + _LOG_SPAN), _largest_file())
    if size < pairs * _CONTROL_BYTES or (descriptor := _system.memory_file()) is None:
        return None
    os.ftruncate(descriptor, size)
    with mmap.mmap(descriptor, pairs * _CONTROL_BYTES) as controls:
        for pair in range(pairs):
            log = _Log(controls, pair)
            _instant.sem_init(log.written, 1, 0)
            _instant.sem_init(log.taken, 1, 0)
    return descriptor


class _Log:
    def __init__(self, controls: mmap.mmap, pair: int) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(controls, pair * _CONTROL_BYTES))
        self.written = ctypes.c_void_p(address)
        self.taken = ctypes.c_void_p(address + 64)
        self.read_position = ctypes.c_uint64.from_address(address + 128)
        self.length = ctypes.c_uint64.from_address(address + 192)
        span = (controls.size() - len(controls)) // (len(controls) // _CONTROL_BYTES)
        self.start = len(controls) + pair * span
        # The rest is the writer's alone.
        self.room = min(span, _largest_file() - self.start)
        self.sent = 0
        self.untaken = 0
        self.diverted = 0
        self.diverted_earlier = 0  # before the log last started over


def _transfer(move: Any, descriptor: int, buffers: list[Any], offset: int, size: int) -> None:
    """Calls preadv or pwritev, and again where one call does not move everything."""
    if len(buffers) <= _MOST_BUFFERS and move(descriptor, buffers, offset) == size:
        return
    for buffer in buffers:
        rest = memoryview(buffer)
        while len(rest):
            moved = move(descriptor, [rest], offset)
            offset, rest = offset + moved, rest[moved:]


class ShmTransport:
    def __init__(
        self, descriptor: int, rank: int, peer: int, processes: int, overflow: Transport
    ) -> None:
        self._descriptor, self._overflow = descriptor, overflow
        self._controls = mmap.mmap(descriptor, processes * processes * _CONTROL_BYTES)
        self._outgoing = _Log(self._controls, rank * processes + peer)
        self._incoming = _Log(self._controls, peer * processes + rank)
        # Spinning takes a core from the very peer that is awaited, unless each rank has its own.
        self._spins = processes <= _system.usable_cores()
        self._waits_until_spin = self._pause = 0

    def send(self, header: bytes, parts: Sequence[Bytes]) -> None:
        log = self._outgoing
        while log.untaken and _instant.sem_trywait(log.taken) == 0:
            log.untaken -= 1
        if not log.untaken:
            self._start_over(log)
        size = sum(map(len, parts))
        head = _PREFIX.pack(len(header), size) + header
        size += len(head)
        length = log.length.value
        if log.diverted > log.diverted_earlier or length + size > log.room:
            self._overflow.send(header, parts)
            log.diverted += 1
        else:
            _transfer(os.pwritev, self._descriptor, [head, *parts], log.start + length, size)
            log.length.value = length + size
        log.sent += 1
        log.untaken += 1
        _instant.sem_post(log.written)

    def receive(self) -> Message:
        log = self._incoming
        self._acquire(log.written)
        if log.read_position.value == log.length.value:
            message = self._overflow.receive()
            _instant.sem_post(log.taken)
            return message
        offset = log.start + log.read_position.value
        header_size, size = _PREFIX.unpack(os.pread(self._descriptor, _PREFIX.size, offset))
        header, body = bytearray(header_size), np.empty(size, dtype=np.uint8)
        size += header_size
        _transfer(os.preadv, self._descriptor, [header, body], offset + _PREFIX.size, size)
        log.read_position.value += _PREFIX.size + size
        _instant.sem_post(log.taken)
        return bytes(header), body

    def backlog(self) -> int:
        log = self._outgoing
        if log.length.value > _KEPT_BYTES:
            return log.sent
        if not (log.diverted and (needed := self._overflow.backlog())):
            return 0
        # The other transport counts only its own messages, and the earlier ones have been taken.
        return needed + log.sent - log.diverted if needed > log.diverted_earlier else 1

    def settle(self) -> None:
        log = self._outgoing
        if log.diverted:
            self._overflow.settle()
        if log.length.value > _KEPT_BYTES:
            while log.untaken:
                self._acquire(log.taken)
                log.untaken -= 1
            self._start_over(log)

    def _start_over(self, log: _Log) -> None:
        if (excess := log.length.value - _KEPT_BYTES) > 0:
            _system.give_back(self._descriptor, log.start + _KEPT_BYTES, excess)
        log.length.value = log.read_position.value = 0
        log.diverted_earlier = log.diverted

    def _acquire(self, semaphore: ctypes.c_void_p) -> None:
        if self._spins and self._spin_for(semaphore):
            return
        while _blocking.sem_wait(semaphore) != 0:
            pass  # a signal arrived

    def _spin_for(self, semaphore: ctypes.c_void_p) -> bool:
        """Spins ever more rarely while that fails, as it does when other jobs share the cores."""
        if self._waits_until_spin:
            self._waits_until_spin -= 1
            return False
        until = perf_counter() + _SPIN_SECONDS
        while perf_counter() < until:
            if _instant.sem_trywait(semaphore) == 0:
                self._pause //= 2
                return True
        self._waits_until_spin, self._pause = self._pause, min(2 * self._pause + 1, _LONGEST_PAUSE)
        return False

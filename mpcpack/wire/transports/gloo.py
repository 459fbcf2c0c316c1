"""Messages over gloo's point-to-point calls.

A direct exchange takes a tenth of the time of gloo's all-reduce. Gloo sends only to a receiver
that has offered a buffer, and accepts a message smaller than the buffer. So each process keeps a
few buffers on offer, and a small message travels in one hop. A large body follows its header.
"""

import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mpcpack.wire.transports.interface import Bytes, LinkLost, Message

_FRAME_BYTES = 1 << 16
_OFFERED_FRAMES = 3
_UNCONFIRMED_FRAMES = 64
_FRAME_TAG, _BODY_TAG = 0x6D7001, 0x6D7002  # clear of the tags that programs choose
_PREFIX = struct.Struct("<HHQ")  # header length, parts that follow the frame, body length


class GlooTransport:
    def __init__(self, group: Any, peer: int) -> None:
        self._group, self._peer = group, peer
        frames = [torch.empty(_FRAME_BYTES, dtype=torch.uint8) for _ in range(_OFFERED_FRAMES)]
        self._offers = deque((group.recv([f], peer, _FRAME_TAG), f, f.numpy()) for f in frames)
        # (gloo's handle, how many messages the peer must have taken for it to complete)
        self._sending: deque[tuple[Any, int]] = deque()
        self._sent = 0
        self._lent_until = 0  # the last message that reads the caller's memory

    def send(self, header: bytes, parts: Sequence[Bytes]) -> None:
        size, group, peer = sum(map(len, parts)), self._group, self._peer
        self._sent += 1
        inline: Sequence[Any] = parts
        following: list[Bytes] = []
        if _PREFIX.size + len(header) + size > _FRAME_BYTES:
            following = [part for part in parts if len(part)]
            if len(following) > 1024:  # their lengths would not fit the frame
                following = [np.concatenate(following)]
            inline = [np.array([len(part) for part in following], dtype="<u8")]
            self._lent_until = self._sent
        frame = bytearray().join([_PREFIX.pack(len(header), len(following), size), header, *inline])
        try:
            work = group.send([torch.frombuffer(frame, dtype=torch.uint8)], peer, _FRAME_TAG)
            self._sending.append((work, self._sent - _OFFERED_FRAMES))
            for part in map(torch.from_numpy, following):
                self._sending.append((group.send([part], peer, _BODY_TAG), self._sent))
        except RuntimeError as error:
            raise LinkLost(peer) from error

    def receive(self) -> Message:
        work, frame, content = self._offers.popleft()
        try:
            work.wait()
            header_size, following, size = _PREFIX.unpack_from(content.data)
            start = _PREFIX.size + header_size
            header = content[_PREFIX.size : start].tobytes()
            if following:
                body = self._receive_body(content[start : start + 8 * following].view("<u8"))
            else:
                body = content[start : start + size].copy()
            self._offers.append((self._group.recv([frame], self._peer, _FRAME_TAG), frame, content))
        except RuntimeError as error:
            raise LinkLost(self._peer) from error
        return header, body

    def _receive_body(self, lengths: np.ndarray) -> Bytes:
        body = np.empty(lengths.sum(), dtype=np.uint8)
        parts = torch.from_numpy(body).split(lengths.tolist())
        for work in [self._group.recv([part], self._peer, _BODY_TAG) for part in parts]:
            work.wait()
        return body

    def backlog(self) -> int:
        if len(self._sending) > _UNCONFIRMED_FRAMES:
            return max(self._lent_until, self._sending[-_UNCONFIRMED_FRAMES // 2 - 1][1], 1)
        return self._lent_until

    def settle(self) -> None:
        sending, taken = self._sending, self.backlog()
        try:
            for _ in range(len(sending)):
                work, needs = sending.popleft()
                if needs <= taken:
                    work.wait()
                else:
                    sending.append((work, needs))
        except RuntimeError as error:
            raise LinkLost(self._peer) from error
        self._lent_until = 0
